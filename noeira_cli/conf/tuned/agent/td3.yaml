# @package _global_
total_steps: 1_000_000
trainer:
  learning_starts: 25_000
