# SAC's settings by task.
pendulum:
  total_steps: 15_000
  trainer.learning_starts: 1_000
  trainer.eval_every: 1_000
  agent.actor_lr: 1e-3
  agent.critic_lr: 1e-3
  agent.alpha_lr: 1e-3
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
paper: &paper  # Haarnoja et al., 2018, "Soft Actor-Critic Algorithms and Applications"
  total_steps: 1_000_000
  env.num_envs: 1
  trainer.learning_starts: 1_000
  agent.initial_alpha: 1.0
paper_half_cheetah: &longer_start
  <<: *paper
  trainer.learning_starts: 10_000
paper_ant: *longer_start
