# PPO's settings by task.
default:
  total_steps: 2_000_000
  trainer.learning_starts: 0
  trainer.updates_per_step: null
  trainer.log_every: 20_000
  trainer.eval_every: 100_000
pendulum: &small
  total_steps: 300_000
  trainer.log_every: 5_000
  trainer.eval_every: 20_000
  agent.learning_rate: 1e-3
reacher: *small
inverted_pendulum: *small
inverted_double_pendulum: *small
custom: *small
gymnasium: *small
pettingzoo: *small
cartpole:
  <<: *small
  agent.update_epochs: 4
half_cheetah:  # with wider exploration and a longer horizon, most seeds settle in a poor gait below 2,000
  agent.initial_log_std: -1.0
  agent.gamma: 0.98
  agent.gae_lambda: 0.92
swimmer:
  agent.gamma: 0.9999  # a stroke pays off too late for 0.99
tag:
  total_steps: 500_000
  agent.learning_rate: 1e-3
  agent.update_epochs: 4
  agent.ent_coef: 0.003
joystick: &joystick
  total_steps: 4_000_000
  env.num_envs: 512
  trainer.log_every: 100_000
  trainer.eval_every: 500_000
  trainer.eval_episodes: 64
  agent.bptt_horizon: 24
  agent.update_epochs: 5
  agent.learning_rate: 1e-3
  agent.min_lr_ratio: 0.03
  agent.gamma: 0.98
  agent.ent_coef: 0.005
  agent.initial_log_std: -1.4
  agent.max_grad_norm: 1.0
  network.hidden: [128, 128]
  network.activation: elu
rough: *joystick  # these three are not tuned: FlashSAC's are
reach: *joystick
lift: *joystick
robot_gpu:  # for tuned=: a GPU learner over native physics. No card has run or timed it
  <<: *joystick
  total_steps: 50_000_000
  env.num_envs: 2_048
  env.physics: mujoco
  trainer.log_every: 500_000
  trainer.eval_every: 2_500_000
  network.hidden: [512, 256, 128]
paper:  # Schulman et al., 2017, for MuJoCo. The rate falls linearly, as in the authors' code
  total_steps: 1_000_000
  env.num_envs: 1
  agent.bptt_horizon: 2_048
  agent.minibatch_size: 64
  agent.learning_rate: [[0, 3e-4], ["${total_steps}", 0]]
