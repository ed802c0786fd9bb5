# @package _global_
agent:
  target_entropy: -1
