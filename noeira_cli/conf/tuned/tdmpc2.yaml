# TD-MPC2's settings by task.
default:
  trainer.learning_starts: 5_000  # five episodes. As many updates follow at once
  trainer.eval_every: 50_000
pendulum:
  total_steps: 10_000
  trainer.learning_starts: 1_000
  trainer.eval_every: 5_000
  <<: &small_network
    network.hidden: [128, 128]
    network.encoder_hidden: [64]
    network.latent: 32
    network.critics: 2
  agent.episodic: false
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
dmc:
  agent.episodic: false
swimmer:
  agent.gamma: 0.9999  # a stroke pays off too late for 0.99
paper: &paper  # Hansen et al., 2024
  total_steps: 1_000_000
  env.num_envs: 1
paper_dmc:
  <<: *paper
  total_steps: 500_000
  env.action_repeat: 2
  trainer.learning_starts: 2_500
  agent.episodic: false
