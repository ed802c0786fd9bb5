# Uniform, with 3-step returns.
defaults:
  - uniform
  - _self_

name: n_step
n_step: 3
