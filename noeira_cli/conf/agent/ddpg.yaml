# DDPG: TD3 with one critic and no target noise.
defaults:
  - td3
  - _self_

name: ddpg
critics: 1
target_noise: 0.0
