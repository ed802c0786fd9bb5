# ReBRAC's settings.
default:
  total_steps: 1_000_000
  network.hidden: [256, 256, 256]
paper: {}  # Tarasov et al., 2023: the defaults are theirs, but for the two costs, which they tune for each dataset
