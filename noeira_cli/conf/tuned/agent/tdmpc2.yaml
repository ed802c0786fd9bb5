# @package _global_
trainer:
  learning_starts: 5_000  # five episodes. As many updates follow at once
  eval_every: 50_000
