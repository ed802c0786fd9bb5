# ReBRAC, which learns continuous actions from a dataset.
defaults:
  - td3
  - _self_

name: rebrac
_target_: noeira_cli.agents.rebrac.ReBRAC
actor_lr: 1e-3
critic_lr: 1e-3
batch_size: 1024
actor_bc: 0.05  # the cost of the actor's squared distance from the data's action. The paper tunes it for each dataset
critic_bc: 0.01  # and that of the next action's, in the target
