# IQL's settings.
default:
  total_steps: 1_000_000
pendulum:
  total_steps: 20_000
  trainer.learning_starts: 1_000  # where it goes on online
  trainer.eval_every: 2_000
paper: {}  # Kostrikov et al., 2022: the defaults are theirs for locomotion
