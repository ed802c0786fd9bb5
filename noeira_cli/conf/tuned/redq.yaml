# REDQ's settings by task. The target entropies are the paper's.
default:
  total_steps: 300_000
  trainer.learning_starts: 5_000
  trainer.updates_per_step: ${noeira.times:20,${env.num_envs}}
pendulum:
  total_steps: 5_000
  trainer.learning_starts: 1_000
  trainer.eval_every: 1_000
  <<: &small_network
    network.hidden: [64, 64]
reacher: &small_mujoco
  total_steps: 100_000
  trainer.learning_starts: 2_000
  trainer.eval_every: 5_000
  <<: *small_network
inverted_pendulum: *small_mujoco
inverted_double_pendulum: *small_mujoco
custom: &unknown
  total_steps: 100_000
  trainer.learning_starts: 1_000
  trainer.eval_every: 5_000
gymnasium: *unknown
swimmer:
  agent.gamma: 0.9999  # a stroke pays off too late for 0.99
hopper: {agent.target_entropy: -1}
half_cheetah: {agent.target_entropy: -3}
walker2d: {agent.target_entropy: -3}
ant: {agent.target_entropy: -4}
humanoid: {agent.target_entropy: -2}
humanoid_v4: {agent.target_entropy: -2}
paper: &paper  # Chen et al., 2021
  env.num_envs: 1
paper_hopper: {<<: *paper, agent.target_entropy: -1}
paper_half_cheetah: {<<: *paper, agent.target_entropy: -3}
paper_walker2d: {<<: *paper, agent.target_entropy: -3}
paper_ant: {<<: *paper, agent.target_entropy: -4}
paper_humanoid: {<<: *paper, agent.target_entropy: -2}
paper_humanoid_v4: {<<: *paper, agent.target_entropy: -2}
