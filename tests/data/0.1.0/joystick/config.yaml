seed: 0
device: cpu
total_steps: 80
env:
  name: joystick
  task: noeira_cli.envs.tasks.joystick.Joystick
  num_envs: 4
  physics: auto
  max_episode_steps: 13
  model: null
  preset: null
  body: null
  keyframe: null
  forward: null
  feet: null
  control_period: 0.02
  timestep: null
  simplify: true
  rough_height: 0.0
  kp: null
  kd: null
  joint_damping: null
  action_scale: 0.75
  action_delay:
  - 0.0
  - 0.02
  noise:
    angular_velocity: 0.2
    gravity: 0.05
    joint_offsets: 0.03
    joint_speeds: 1.5
  forward_speed:
  - -1.0
  - 1.0
  sideways_speed:
  - -0.5
  - 0.5
  turning_rate:
  - -1.0
  - 1.0
  command: null
  command_seconds: 5.0
  push_speed: 0.5
  push_seconds: 5.0
  gait_frequency: 2.0
  step_height: 0.06
  max_tilt: 1.2
  reset_noise_scale: 0.1
  rewards:
    speed: 2.0
    turning: 1.0
    gait: 2.5
    pose: 0.3
    tilt: -5.0
    height: -20.0
    bounce: -0.5
    wobble: -0.03
    action_rate: -0.6
    torque: 0.0
    joint_limits: -1.0
    landing: -0.1
  reward_floor: 0.0
  randomize:
    mass:
    - 0.9
    - 1.1
    trunk_mass:
    - 0.8
    - 1.25
    com:
    - -0.03
    - 0.03
    armature:
    - 0.6
    - 1.4
    friction:
    - 0.5
    - 1.25
    gains:
    - 0.9
    - 1.1
agent:
  name: ppo
  _target_: noeira_cli.agents.ppo.PPO
  batch_size: auto
  bptt_horizon: 6
  minibatch_size: 12
  max_minibatch_size: 32768
  update_epochs: 2
  gamma: 0.98
  gae_lambda: 0.95
  clip_coef: 0.2
  vf_coef: 0.5
  vf_clip_coef: null
  ent_coef: 0.005
  vtrace_rho_clip: null
  vtrace_c_clip: null
  prio_alpha: 0.0
  prio_beta0: 0.2
  optimizer: adam
  learning_rate: 0.001
  anneal_lr: true
  min_lr_ratio: 0.03
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_eps: 1.0e-05
  max_grad_norm: 1.0
  use_rnn: false
  rnn_size: 128
  shared_encoder: false
  initial_log_std: -1.4
  normalize_reward: true
  cpu_offload: false
network:
  name: small_tanh
  _target_: noeira_cli.networks.mlp.MLP
  hidden:
  - 8
  - 8
  actor_hidden: null
  activation: elu
  layer_norm: false
  dropout: 0.0
  normalize_obs: true
replay:
  name: rollout
  _target_: noeira_cli.replay.rollout.Rollout
trainer:
  updates_per_step: null
  learning_starts: 0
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
tuned: ppo/joystick
init_from: null
name: null
tags: []
note: null
