# @package _global_
total_steps: 300_000
trainer:
  learning_starts: 5_000
  updates_per_step: ${noeira.times:20,${env.num_envs}}
