# FlashSAC for a CPU: critics of one residual block, 128 wide, and an actor of one, 64 wide.
defaults:
  - flashsac
  - _self_

name: flashsac_small
hidden: [128]
actor_hidden: [64]
widening: 2
