# @package _global_
# For a GPU: thousands of environments and large batches, after FastSAC. Untuned: it has not run on one.
defaults:
  - override /agent: sac
  - override /network: layer_norm

total_steps: 20_000_000
env:
  num_envs: 2_048
network:
  hidden: [768, 384, 192]
  actor_hidden: [512, 256, 128]
  activation: silu
replay:
  capacity: ${noeira.times:1024,${env.num_envs}}
agent:
  batch_size: 8_192
  gamma: 0.97
  tau: 0.125
  actor_delay: 4
  actor_q: mean
  initial_alpha: 0.001
  target_entropy: 0
trainer:
  updates_per_step: 8
  learning_starts: ${noeira.times:10,${env.num_envs}}
  precision: bfloat16
  log_every: 200_000
  eval_every: 1_000_000
