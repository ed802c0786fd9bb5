# @package _global_
# A running HalfCheetah in a minute or two on a CPU: a small CrossQ, with fewer updates.
defaults:
  - override /agent: crossq

total_steps: 100_000
env:
  num_envs: 16
network:
  hidden: [128, 128]
  actor_hidden: [128, 128]
agent:
  batch_size: 128
  gamma: 0.98
  initial_alpha: 0.1
  actor_lr: 2e-3
  critic_lr: 2e-3
trainer:
  updates_per_step: 6
  learning_starts: 4_000
  compile: true
