# @package _global_
trainer:
  learning_starts: 10_000  # as in the TD3 paper, for this task
