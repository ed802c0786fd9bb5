# @package _global_
total_steps: 50_000
trainer:
  learning_starts: 1_000
  eval_every: 2_500
  updates_per_step: 4
