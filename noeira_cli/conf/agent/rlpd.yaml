# RLPD: REDQ that learns online, with half of each batch from a dataset.
defaults:
  - redq
  - _self_

name: rlpd
_target_: noeira_cli.agents.rlpd.RLPD
target_entropy: null  # null: minus half the number of action dimensions
