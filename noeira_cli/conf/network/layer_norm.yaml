# Layer norm in every hidden layer, and normalised observations.
defaults:
  - mlp
  - _self_

name: layer_norm
layer_norm: true
normalize_obs: true
