# Critics of 2 x 2,048 and an actor of 2 x 256. CrossQ's default.
defaults:
  - mlp
  - _self_

name: wide_critics
hidden: [2048, 2048]
actor_hidden: [256, 256]
