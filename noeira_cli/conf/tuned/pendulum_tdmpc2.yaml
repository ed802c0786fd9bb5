# @package _global_
total_steps: 10_000
agent:
  episodic: false
trainer:
  eval_every: 5_000
