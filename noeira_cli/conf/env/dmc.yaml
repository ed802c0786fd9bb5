# DeepMind Control: env=dmc env.id=walker-walk
name: dmc
task: noeira_cli.envs.tasks.dmc.task.DeepMindControl
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: null  # 1,000 control steps
id: ???  # DOMAIN-TASK
action_repeat: 1  # control steps for each action. TD-MPC2's paper uses 2
