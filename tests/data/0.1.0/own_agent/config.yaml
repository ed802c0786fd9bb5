seed: 0
device: cpu
total_steps: 80
env:
  name: pendulum
  task: noeira_cli.envs.tasks.classic.Pendulum
  num_envs: 4
  physics: auto
  max_episode_steps: 13
agent:
  name: plain
  _target_: user_code.Plain
  actor_lr: 0.001
  critic_lr: 0.001
  gamma: 0.99
  tau: 0.005
  batch_size: 16
  exploration_noise: 0.1
  target_noise: 0.2
  target_noise_clip: 0.5
  actor_delay: 2
  critics: 2
network:
  name: mlp
  _target_: noeira_cli.networks.mlp.MLP
  hidden:
  - 8
  - 8
  actor_hidden: null
  activation: relu
  layer_norm: false
  dropout: 0.0
  normalize_obs: false
replay:
  name: uniform
  _target_: noeira_cli.replay.uniform.UniformReplay
  capacity: 100
  n_step: 1
trainer:
  updates_per_step: 2
  learning_starts: 40
  log_every: 40
  eval_every: 80
  eval_episodes: 2
  checkpoint_every: 80
  compile: false
  cuda_graph: auto
  precision: float32
  deterministic: false
  threads: null
  stop_at_return: null
  max_minutes: null
  compile_mode: default
  processes: 1
  overlap: auto
  best_by: eval_return
  action_masks: true
  keep_every: 0
  video_every: 0
logger:
  remote:
    _target_: noeira_cli.report.remote.live.RemoteLogger
policies: null
run_dir: null
resume: null
trust: false
tuned: td3/pendulum
init_from: null
name: null
tags: []
note: null
