# @package _global_
agent:
  update_epochs: 4
