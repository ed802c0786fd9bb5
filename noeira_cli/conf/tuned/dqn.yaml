# DQN's settings by task. Those for tasks with continuous actions serve an env that extends one with discrete actions.
pendulum:
  total_steps: 20_000
  trainer.learning_starts: 1_000
  trainer.eval_every: 1_000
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
cartpole:
  total_steps: 50_000
  trainer.learning_starts: 1_000
  trainer.eval_every: 2_500
  trainer.updates_per_step: ${noeira.times:0.5,${env.num_envs}}
  agent.critic_lr: [[0, 5e-4], [20_000, 5e-4], [40_000, 1e-5]]  # at a steady rate, a balanced pole is unlearned
  replay.n_step: 3  # with 1, most seeds end far below 500
paper:  # Mnih et al., 2015, for Atari, but with Adam. Four environments give its update for every four transitions
  total_steps: 50_000_000
  env.num_envs: 4
  trainer.updates_per_step: 1
  trainer.learning_starts: 50_000
  trainer.log_every: 50_000
  trainer.eval_every: 250_000
  agent.critic_lr: 2.5e-4
  agent.batch_size: 32
  agent.epsilon: [[0, 1.0], [1_000_000, 0.1]]
  agent.target_every: 10_000
