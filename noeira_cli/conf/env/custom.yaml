# Yours: env.task=file.py:Class
name: custom
task: ???
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: null  # the task's max_episode_steps, by default 1,000
# Any further key is passed to the task's constructor.
