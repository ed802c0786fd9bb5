# Reacher-v5
name: reacher
task: noeira_cli.envs.tasks.arms.Reacher
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: 50
terminate_when_unhealthy: false  # this task has no unhealthy state
frame_skip: 2
reward_dist_weight: 1.0
reward_control_weight: 1.0
