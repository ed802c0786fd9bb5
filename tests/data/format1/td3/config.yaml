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
  name: mlp
  _target_: noeira_cli.networks.mlp.MLP
  hidden:
  - 4
  actor_hidden: null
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
  name: td3
  _target_: noeira_cli.agents.td3.TD3
  actor_lr: 0.001
  critic_lr:
  - - 0
    - 0.0
  - - 100
    - 0.003
  gamma: 0.99
  tau: 0.005
  batch_size: 16
  exploration_noise: 0.1
  target_noise: 0.2
  target_noise_clip: 0.5
  actor_delay: 2
  critics: 2
env:
  name: pendulum
  task: noeira_cli.envs.tasks.classic.Pendulum
  num_envs: 4
  physics: auto
  max_episode_steps: 13
logger: {}
