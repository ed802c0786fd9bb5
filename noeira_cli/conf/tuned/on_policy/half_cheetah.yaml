# @package _global_
# With wider exploration and a longer horizon, most seeds settle in a poor gait below 2,000.
agent:
  initial_log_std: -1.0
  gamma: 0.98
  gae_lambda: 0.92
