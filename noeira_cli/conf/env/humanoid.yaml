# Humanoid-v5
name: humanoid
task: noeira_cli.envs.tasks.runners.Humanoid
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: 1000
terminate_when_unhealthy: true
frame_skip: 5
forward_reward_weight: 1.25
ctrl_cost_weight: 0.1
contact_cost_weight: 5e-7
healthy_reward: 5.0
healthy_z_range: [1.0, 2.0]
reset_noise_scale: 0.01
