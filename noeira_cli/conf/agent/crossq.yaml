# CrossQ: SAC with batch renormalisation in place of target networks.
defaults:
  - _self_
  - override /network@_global_.network: wide_critics

name: crossq
_target_: noeira_cli.agents.crossq.CrossQ
actor_lr: 1e-3
critic_lr: 1e-3
alpha_lr: 1e-3
gamma: 0.99
batch_size: 256
alpha: auto  # auto: tuned from initial_alpha towards target_entropy; or a number or a schedule
initial_alpha: 1.0
target_entropy: null  # null: minus the number of action dimensions
actor_delay: 3  # updates for each of the actor's
critics: 2
adam_beta1: 0.5
renorm_warm_up: 100_000  # a network's training passes with plain batch norm
