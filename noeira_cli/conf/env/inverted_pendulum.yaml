# InvertedPendulum-v5
name: inverted_pendulum
task: noeira_cli.envs.tasks.arms.InvertedPendulum
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: 1000
terminate_when_unhealthy: true
frame_skip: 2
reset_noise_scale: 0.01
