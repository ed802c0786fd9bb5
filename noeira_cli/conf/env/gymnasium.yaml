# Any id: env.id=Acrobot-v1
name: gymnasium
task: noeira_cli.envs.gymnasium_task.GymnasiumTask
num_envs: 8
physics: auto
max_episode_steps: null  # the id's own limit, or else 1,000
id: ???
kwargs: {}  # for gymnasium.make
