# @package _global_
total_steps: 50_000
agent:
  critic_lr: [[0, 5e-4], [20_000, 5e-4], [40_000, 1e-5]]  # at a steady rate, a balanced pole is unlearned
replay:
  n_step: 3  # with 1, most seeds end far below 500
trainer:
  learning_starts: 1_000
  eval_every: 2_500
  updates_per_step: ${noeira.times:0.5,${env.num_envs}}
