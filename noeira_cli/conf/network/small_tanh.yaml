# 2 x 64 with tanh, and normalised observations. PPO's default.
defaults:
  - mlp
  - _self_

name: small_tanh
hidden: [64, 64]
activation: tanh
normalize_obs: true
