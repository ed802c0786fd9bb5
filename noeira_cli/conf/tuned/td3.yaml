# TD3's settings by task. DDPG extends TD3, so they are its settings too.
default:
  total_steps: 1_000_000
  trainer.learning_starts: 25_000
pendulum:
  total_steps: 20_000
  trainer.learning_starts: 1_000
  trainer.eval_every: 1_000
  agent.actor_lr: 1e-3
  agent.critic_lr: 1e-3
reacher: &small_mujoco
  total_steps: 100_000
  trainer.learning_starts: 2_000
  trainer.eval_every: 5_000
inverted_pendulum: *small_mujoco
inverted_double_pendulum: *small_mujoco
custom: &unknown
  total_steps: 100_000
  trainer.learning_starts: 1_000
  trainer.eval_every: 5_000
gymnasium: *unknown
swimmer:
  agent.gamma: 0.9999  # a stroke pays off too late for 0.99
half_cheetah:
  trainer.learning_starts: 10_000  # as in the TD3 paper, for this task
paper: &paper  # Fujimoto et al., 2018
  env.num_envs: 1
  trainer.learning_starts: 1_000
  agent.actor_lr: 1e-3
  agent.critic_lr: 1e-3
  agent.batch_size: 100
  network.hidden: [400, 300]
paper_half_cheetah: &longer_start
  <<: *paper
  trainer.learning_starts: 10_000
paper_ant: *longer_start
paper_ddpg: &paper_ddpg  # as that paper retuned it
  <<: *paper
  agent.actor_delay: 1
paper_ddpg_half_cheetah: &ddpg_longer_start
  <<: *paper_ddpg
  trainer.learning_starts: 10_000
paper_ddpg_ant: *ddpg_longer_start
