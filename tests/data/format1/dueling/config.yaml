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
  dropout: 0.1
  normalize_obs: false
replay:
  name: n_step
  _target_: noeira_cli.replay.uniform.UniformReplay
  capacity: 150
  n_step: 3
agent:
  name: dqn
  _target_: noeira_cli.agents.dqn.DQN
  critic_lr:
  - - 0
    - 0.0005
  - - 20000
    - 0.0005
  - - 40000
    - 1.0e-05
  gamma: 0.99
  batch_size: 16
  epsilon:
  - - 0
    - 1.0
  - - 10000
    - 0.04
  target_every: 128
  max_grad_norm: 10.0
  double: true
  dueling: true
env:
  name: cartpole
  task: noeira_cli.envs.tasks.classic.CartPole
  num_envs: 4
  physics: auto
  max_episode_steps: 13
  terminate_when_unhealthy: true
logger: {}
