# @package _global_
agent:
  actor_lr: 1e-3
  critic_lr: 1e-3
