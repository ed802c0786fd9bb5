# Hopper-v5
name: hopper
task: noeira_cli.envs.tasks.runners.Hopper
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: 1000
terminate_when_unhealthy: true
frame_skip: 4
forward_reward_weight: 1.0
ctrl_cost_weight: 1e-3
healthy_reward: 1.0
healthy_z_range: [0.7, .inf]
healthy_angle_range: [-0.2, 0.2]
reset_noise_scale: 5e-3
