policies: null
run_dir: null
resume: null
trust: false
seed: 0
device: cpu
total_steps: 80
trainer:
  updates_per_step: 2
  learning_starts: 40
  log_every: 40
  eval_every: 80
  eval_episodes: 2
  checkpoint_every: 80
  compile: false
  compile_mode: default
  cuda_graph: auto
  precision: float32
  deterministic: false
  threads: null
  stop_at_return: null
  max_minutes: null
network:
  name: wide_critics
  _target_: noeira_cli.networks.mlp.MLP
  hidden:
  - 4
  actor_hidden:
  - 4
  activation: relu
  layer_norm: false
  dropout: 0.0
  normalize_obs: false
replay:
  name: uniform
  _target_: noeira_cli.replay.uniform.UniformReplay
  capacity: 150
  n_step: 1
agent:
  name: crossq
  _target_: noeira_cli.agents.crossq.CrossQ
  actor_lr: 0.001
  critic_lr:
  - - 0
    - 0.0
  - - 100
    - 0.003
  alpha_lr: 0.001
  gamma: 0.99
  batch_size: 16
  alpha: auto
  initial_alpha: 1.0
  target_entropy: null
  actor_delay: 3
  critics: 2
  adam_beta1: 0.5
  renorm_warm_up: 10
env:
  name: pendulum
  task: noeira_cli.envs.tasks.classic.Pendulum
  num_envs: 4
  physics: auto
  max_episode_steps: 13
logger: {}
