# TD3+BC, which learns continuous actions from a dataset.
defaults:
  - td3
  - _self_

name: td3_bc
_target_: noeira_cli.agents.td3_bc.TD3BC
alpha: 2.5  # the weight of the critic's value against the error in cloning the data
