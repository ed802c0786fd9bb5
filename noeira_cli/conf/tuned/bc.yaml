# Behaviour cloning's settings.
default:
  total_steps: 100_000
