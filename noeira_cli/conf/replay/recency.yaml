# Draws newer transitions more often. FlashSAC's default.
defaults:
  - uniform
  - _self_

name: recency
_target_: noeira_cli.replay.recency.RecencyReplay
horizon: ${noeira.times:0.08,${total_steps}}  # a transition's weight is 1 - age / horizon, with its age in transitions
floor: 0.1  # the least weight
