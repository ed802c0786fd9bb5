# InvertedDoublePendulum-v5
name: inverted_double_pendulum
task: noeira_cli.envs.tasks.arms.InvertedDoublePendulum
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: 1000
terminate_when_unhealthy: true
frame_skip: 5
healthy_reward: 10.0
reset_noise_scale: 0.1
