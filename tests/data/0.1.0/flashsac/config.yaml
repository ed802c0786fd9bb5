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
  name: flashsac
  _target_: noeira_cli.agents.flashsac.FlashSAC
  lr: 0.001
  final_lr_ratio: 0.5
  gamma: 0.99
  tau: 0.01
  batch_size: 16
  alpha: auto
  initial_alpha: 0.01
  target_std: 0.15
  actor_delay: 2
  critics: 2
  atoms: 11
  project_weights: true
  max_noise_hold: 16
network:
  name: flashsac
  _target_: noeira_cli.agents.flashsac.FlashNetwork
  hidden:
  - 8
  - 8
  actor_hidden:
  - 8
  widening: 2
  normalize_obs: false
replay:
  name: recency
  _target_: noeira_cli.replay.recency.RecencyReplay
  capacity: 100
  n_step: 1
  horizon: 6
  floor: 0.1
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
tuned: flashsac/pendulum
init_from: null
name: null
tags: []
note: null
