# Swimmer-v5
name: swimmer
task: noeira_cli.envs.tasks.runners.Swimmer
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: 1000
terminate_when_unhealthy: false  # this task has no unhealthy state
frame_skip: 4
forward_reward_weight: 1.0
ctrl_cost_weight: 1e-4
reset_noise_scale: 0.1
