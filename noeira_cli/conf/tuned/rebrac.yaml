# ReBRAC's settings.
default:
  total_steps: 1_000_000
  network.hidden: [256, 256, 256]
pendulum:
  total_steps: 20_000
  trainer.learning_starts: 1_000  # where it goes on online
  trainer.eval_every: 2_000
paper: {}  # Tarasov et al., 2023: the defaults are theirs, but for the two costs, which they tune for each dataset
