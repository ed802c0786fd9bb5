# @package _global_
total_steps: 600_000
agent:
  gamma: 0.9999  # a stroke pays off too late for 0.99
