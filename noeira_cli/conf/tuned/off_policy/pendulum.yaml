# @package _global_
total_steps: 20_000
trainer:
  learning_starts: 1_000
  eval_every: 1_000
