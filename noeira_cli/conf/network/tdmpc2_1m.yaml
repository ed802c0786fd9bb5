# TD-MPC2's world model, with 1 million parameters.
defaults:
  - tdmpc2_5m
  - _self_

name: tdmpc2_1m
hidden: [384, 384]
latent: 128
critics: 2
