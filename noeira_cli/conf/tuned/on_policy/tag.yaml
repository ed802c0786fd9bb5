# @package _global_
total_steps: 500_000
agent:
  learning_rate: 1e-3
  update_epochs: 4
  ent_coef: 0.003
