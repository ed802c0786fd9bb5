# @package _global_
total_steps: 100_000
trainer:
  learning_starts: 2_000
  eval_every: 5_000
