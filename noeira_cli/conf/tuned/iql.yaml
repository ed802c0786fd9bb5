# IQL's settings.
default:
  total_steps: 1_000_000
paper: {}  # Kostrikov et al., 2022: the defaults are theirs for locomotion
