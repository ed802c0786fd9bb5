# @package _global_
total_steps: 15_000
agent:
  actor_lr: 1e-3
  critic_lr: 1e-3
  alpha_lr: 1e-3
