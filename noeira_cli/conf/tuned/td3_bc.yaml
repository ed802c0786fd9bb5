# TD3+BC's settings.
default:
  total_steps: 1_000_000
  network.normalize_obs: true
pendulum:
  total_steps: 20_000
  trainer.learning_starts: 1_000  # where it goes on online
  trainer.eval_every: 2_000
paper: {}  # Fujimoto and Gu, 2021: the defaults are theirs
