# RLPD's settings.
default:
  total_steps: 250_000
  trainer.learning_starts: 5_000
  trainer.updates_per_step: ${noeira.times:20,${env.num_envs}}
pendulum:
  total_steps: 5_000
  trainer.learning_starts: 1_000
  trainer.eval_every: 1_000
  network.hidden: [64, 64]
paper:  # Ball et al., 2023
  env.num_envs: 1
