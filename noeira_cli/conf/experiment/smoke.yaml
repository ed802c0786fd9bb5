# @package _global_
# A few seconds of the main job with a small network, to check an installation.
total_steps: 2_048
network:
  hidden: [32, 32]
replay:
  capacity: 10_000
trainer:
  learning_starts: 1_024
  updates_per_step: 8
  log_every: 512
  eval_episodes: 2
