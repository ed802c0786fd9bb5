# @package _global_
trainer:
  learning_starts: 5_000
