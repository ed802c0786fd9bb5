# @package _global_
# PPO with PufferLib's defaults, which suit thousands of environments. Add env=.
defaults:
  - override /agent: ppo
  - override /network: mlp

total_steps: 10_000_000
env:
  num_envs: 1_024
network:
  hidden: [128]
  activation: gelu
agent:
  shared_encoder: true
  bptt_horizon: 64
  minibatch_size: 8_192
  update_epochs: 1
  gamma: 0.995
  gae_lambda: 0.9
  vf_coef: 2.0
  vf_clip_coef: 0.2
  ent_coef: 0.001
  vtrace_rho_clip: 1.0
  vtrace_c_clip: 1.0
  prio_alpha: 0.8
  optimizer: muon
  learning_rate: 0.015
  adam_beta1: 0.95
  adam_eps: 1e-12
  max_grad_norm: 1.5
trainer:
  log_every: 131_072
  eval_every: 1_048_576
