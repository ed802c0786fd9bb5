seed: 0
device: cpu
total_steps: 80
env:
  name: custom
  task: user_code.Lamp
  num_envs: 4
  physics: auto
  max_episode_steps: 13
agent:
  name: sac
  _target_: noeira_cli.agents.sac.SAC
  actor_lr: 0.0003
  critic_lr: 0.0003
  alpha_lr: 0.0003
  gamma: 0.99
  tau: 0.005
  batch_size: 16
  alpha: auto
  initial_alpha: 0.2
  target_entropy: null
  actor_delay: 1
  critics: 2
  target_critics: 2
  actor_q: min
network:
  name: cnn
  _target_: noeira_cli.networks.cnn.CNN
  convolutions:
  - - 4
    - 3
    - 2
  features: 8
  channels: auto
  frame_stack: 2
  shift: 1
  hidden:
  - 8
  - 8
  actor_hidden: null
  activation: relu
  layer_norm: false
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
tuned: sac/custom
init_from: null
name: null
tags: []
note: null
