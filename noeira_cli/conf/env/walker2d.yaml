# Walker2d-v5
name: walker2d
task: noeira_cli.envs.tasks.runners.Walker2d
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: 1000
terminate_when_unhealthy: true
frame_skip: 4
forward_reward_weight: 1.0
ctrl_cost_weight: 1e-3
healthy_reward: 1.0
healthy_z_range: [0.8, 2.0]
healthy_angle_range: [-1.0, 1.0]
reset_noise_scale: 5e-3
