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
env:
  name: hopper
  task: noeira_cli.envs.tasks.runners.Hopper
  num_envs: 4
  physics: auto
  max_episode_steps: 13
  terminate_when_unhealthy: true
  frame_skip: 4
  forward_reward_weight: 1.0
  ctrl_cost_weight: 0.001
  healthy_reward: 1.0
  healthy_z_range:
  - 0.7
  - .inf
  healthy_angle_range:
  - -0.2
  - 0.2
  reset_noise_scale: 0.005
logger: {}
