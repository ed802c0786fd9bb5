# HalfCheetah-v5
name: half_cheetah
task: noeira_cli.envs.tasks.runners.HalfCheetah
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: 1000
terminate_when_unhealthy: false  # this task has no unhealthy state
frame_skip: 5
forward_reward_weight: 1.0
ctrl_cost_weight: 0.1
reset_noise_scale: 0.1
