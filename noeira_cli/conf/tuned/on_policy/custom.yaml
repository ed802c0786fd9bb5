# @package _global_
total_steps: 300_000
agent:
  learning_rate: 1e-3
trainer:
  log_every: 5_000
  eval_every: 20_000
