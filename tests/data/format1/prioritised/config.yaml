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
  name: layer_norm
  _target_: noeira_cli.networks.mlp.MLP
  hidden:
  - 4
  actor_hidden: null
  activation: relu
  layer_norm: true
  dropout: 0.0
  normalize_obs: true
replay:
  name: prioritised
  _target_: noeira_cli.replay.prioritised.PrioritisedReplay
  capacity: 150
  n_step: 3
  alpha: 0.6
  beta:
  - - 0
    - 0.4
  - - 80
    - 1.0
agent:
  name: sac
  _target_: noeira_cli.agents.sac.SAC
  actor_lr: 0.001
  critic_lr: 0.001
  alpha_lr: 0.001
  gamma: 0.99
  tau: 0.005
  batch_size: 16
  alpha:
  - cosine
  - - 0
    - 1.0
  - - 99
    - 0.0
  initial_alpha: 0.2
  target_entropy: null
  actor_delay: 1
  critics: 2
  target_critics: 2
  actor_q: min
env:
  name: pendulum
  task: noeira_cli.envs.tasks.classic.Pendulum
  num_envs: 4
  physics: auto
  max_episode_steps: 13
logger: {}
