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
  name: tdmpc2_5m
  _target_: noeira_cli.networks.world_model.WorldModel
  hidden:
  - 4
  encoder_hidden:
  - 4
  latent: 8
  critics: 2
  activation: mish
  dropout: 0.01
  normalize_obs: false
  actor_hidden: null
replay:
  name: sequence
  _target_: noeira_cli.replay.sequence.SequenceReplay
  capacity: 150
agent:
  name: tdmpc2
  _target_: noeira_cli.agents.tdmpc2.TDMPC2
  learning_rate:
  - - 0
    - 0.0
  - - 100
    - 0.003
  encoder_lr_scale: 0.3
  gamma: null
  tau: 0.01
  batch_size: 16
  horizon: 2
  rho: 0.5
  consistency_coef: 20.0
  reward_coef: 0.1
  value_coef: 0.1
  termination_coef: 1.0
  entropy_coef: 0.0001
  max_grad_norm: 20.0
  episodic: true
  iterations: 2
  num_samples: 12
  num_elites: 12
  num_pi_trajs: 2
  temperature: 0.5
  min_std: 0.05
  max_std: 2.0
env:
  name: pendulum
  task: noeira_cli.envs.tasks.classic.Pendulum
  num_envs: 4
  physics: auto
  max_episode_steps: 13
logger: {}
