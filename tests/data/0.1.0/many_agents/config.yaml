seed: 0
device: cpu
total_steps: 80
env:
  name: tag
  task: noeira_cli.envs.tasks.tag.Tag
  num_envs: 4
  physics: auto
  max_episode_steps: 13
  num_agents: 5
  num_taggers: null
  neighbours: 3
  area_per_agent: 5.0
  tagger_speed: 0.1
  runner_speed: 0.1
  catch_radius: 1.0
agent:
  name: ppo
  _target_: noeira_cli.agents.ppo.PPO
  batch_size: auto
  bptt_horizon: 3
  minibatch_size: 12
  max_minibatch_size: 32768
  update_epochs: 2
  gamma: 0.99
  gae_lambda: 0.95
  clip_coef: 0.2
  vf_coef: 0.5
  vf_clip_coef: null
  ent_coef: 0.003
  vtrace_rho_clip: null
  vtrace_c_clip: null
  prio_alpha: 0.0
  prio_beta0: 0.2
  optimizer: adam
  learning_rate: 0.001
  anneal_lr: true
  min_lr_ratio: 0.0
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_eps: 1.0e-05
  max_grad_norm: 0.5
  use_rnn: false
  rnn_size: 128
  shared_encoder: false
  initial_log_std: 0.0
  normalize_reward: true
  cpu_offload: false
network:
  name: small_tanh
  _target_: noeira_cli.networks.mlp.MLP
  hidden:
  - 8
  - 8
  actor_hidden: null
  activation: tanh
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
policies:
  runners:
    frozen: true
run_dir: null
resume: null
trust: false
tuned: ppo/tag
init_from: null
name: null
tags: []
note: null
