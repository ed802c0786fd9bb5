# TD3+BC's settings.
default:
  total_steps: 1_000_000
  network.normalize_obs: true
paper: {}  # Fujimoto and Gu, 2021: the defaults are theirs
