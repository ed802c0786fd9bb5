# CrossQ's settings by task.
default:
  trainer.learning_starts: 5_000
pendulum:
  total_steps: 10_000
  trainer.learning_starts: 1_000
  trainer.eval_every: 1_000
  <<: &small_network
    network.hidden: [256, 256]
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
paper:  # Bhatt et al., 2024
  total_steps: 1_000_000
  env.num_envs: 1
