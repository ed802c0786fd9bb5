# FlashSAC's settings by task, and those of experiment=fast by device.
default:
  trainer.learning_starts: 10_000
pendulum:
  total_steps: 10_000
  trainer.learning_starts: 1_000
  trainer.eval_every: 1_000
  <<: &small_network
    network.hidden: [128]
    network.actor_hidden: [64]
    network.widening: 2
    agent.batch_size: 128
    agent.lr: 1e-3
reacher: &small_mujoco
  total_steps: 100_000
  trainer.learning_starts: 2_000
  trainer.eval_every: 5_000
  <<: *small_network
inverted_pendulum: *small_mujoco
inverted_double_pendulum: *small_mujoco
custom: &unknown
  total_steps: 100_000
  trainer.learning_starts: 1_000
  trainer.eval_every: 5_000
gymnasium: *unknown
swimmer:
  agent.gamma: 0.9999  # a stroke pays off too late for 0.99
fast_cpu: &fast
  total_steps: 500_000
  env.num_envs: 16
  trainer.updates_per_step: ${noeira.times:0.25,${env.num_envs}}
  trainer.learning_starts: 10_000  # with half as many, the low first alpha often turns HalfCheetah onto its back
  trainer.eval_every: 25_000
  agent.initial_alpha: 0.002  # with more, finger-spin often learns to bat the spinner to and fro, and keeps to that
  agent.final_lr_ratio: 0.1
  agent.tau: 0.05  # there are few updates, so values must spread quickly
  agent.max_noise_seconds: 0.09  # short steps need held noise, but it harms HalfCheetah, whose steps take 0.05 s
  agent.batch_size: 128
  agent.lr: 1e-3
  replay.n_step: 3
  network.hidden: [128, 128]
  network.actor_hidden: [64, 64]
  network.widening: null  # the plain trunk, which is the quickest
fast_gpu:  # wider networks and larger batches. With 64 environments and half the updates, HalfCheetah often got stuck
  <<: *fast
  trainer.learning_starts: 5_000
  trainer.log_every: 5_000
  agent.initial_alpha: 0.01
  agent.max_noise_hold: 1
  agent.max_noise_seconds: null
  agent.batch_size: 256
  network.hidden: [256, 256]
  network.actor_hidden: [128, 128]
fast_gpu_untuned:  # for tuned=: the published settings for a GPU simulator. They have not been tried
  total_steps: 50_000_000
  env.num_envs: 1_024
  trainer.updates_per_step: 2
  trainer.learning_starts: 100_000
  trainer.precision: bfloat16
  trainer.log_every: 200_000
  trainer.eval_every: 1_000_000
  agent.batch_size: 2_048
  replay.capacity: 10_000_000
  replay.n_step: 3
  replay.horizon: ${noeira.times:2000,${env.num_envs}}
joystick: &joystick
  total_steps: 1_600_000
  env.num_envs: 64
  trainer.updates_per_step: 3
  trainer.learning_starts: 10_000
  trainer.log_every: 25_000
  trainer.eval_every: 200_000
  trainer.eval_episodes: 64
  agent.gamma: 0.97
  agent.final_lr_ratio: 0.1
  agent.tau: 0.05
  agent.max_noise_hold: 1
  agent.batch_size: 128
  agent.lr: 1e-3
  replay.n_step: 3
  network.hidden: [128, 128]
  network.actor_hidden: [128, 128]
  network.widening: null
reach: &arm
  <<: *joystick
  total_steps: 250_000
  env.num_envs: 32
  trainer.updates_per_step: 4
  trainer.learning_starts: 5_000
  trainer.eval_every: 50_000
  agent.gamma: 0.94
  agent.atoms: 51
lift:
  <<: *arm
  total_steps: 800_000
  trainer.eval_every: 100_000
rough:
  <<: *joystick
  total_steps: 3_000_000
  trainer.eval_every: 400_000
  agent.gamma: 0.975
  trainer.updates_per_step: 4
  agent.atoms: 51
  agent.target_std: 0.13
joystick_humanoid:
  <<: *joystick
  total_steps: 2_600_000
  trainer.updates_per_step: 4
  trainer.eval_every: 400_000
  agent.gamma: 0.975
  agent.atoms: 51
  agent.target_std: 0.13
robot_gpu:  # for tuned=: a GPU learner over native physics, near UniLab's sizes. No card has run or timed it
  <<: *joystick
  total_steps: 10_000_000
  env.num_envs: 1_024
  env.physics: mujoco
  trainer.updates_per_step: 8
  trainer.learning_starts: 50_000
  trainer.log_every: 200_000
  trainer.eval_every: 1_000_000
  agent.batch_size: 2_048
  network.hidden: [512, 512]
  network.actor_hidden: [256, 256]
paper:  # the authors' settings for a simulator on a CPU, and so uniform replay
  total_steps: 1_000_000
  env.num_envs: 1
  replay.floor: 1.0
