# @package _global_
agent:
  gamma: 0.9999  # a stroke pays off too late for 0.99
