# @package _global_
total_steps: 2_000_000
trainer:
  learning_starts: 0
  updates_per_step: null
  log_every: 20_000
  eval_every: 100_000
