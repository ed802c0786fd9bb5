seed: 0
device: cpu
total_steps: 80
env:
  name: custom
  task: user_code.Reach
  num_envs: 4
  physics: auto
  max_episode_steps: 13
agent:
  name: dqn
  _target_: noeira_cli.agents.dqn.DQN
  critic_lr: 0.0005
  gamma: 0.99
  batch_size: 16
  epsilon:
  - - 0
    - 1.0
  - - 10000
    - 0.04
  target_every: 128
  max_grad_norm: 10.0
  double: false
  dueling: false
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
  name: her
  _target_: noeira_cli.replay.hindsight.HindsightReplay
  capacity: 100
  goals: 4
  strategy: future
  reward: null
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
tuned: dqn/custom
init_from: null
name: null
tags: []
note: null
