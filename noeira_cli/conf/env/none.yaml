# No environment, for a run that only learns from a dataset. It is the choice where dataset= is given alone.
name: none
task: noeira_cli.envs.no_task.NoTask
num_envs: 1
physics: auto
max_episode_steps: null
action_bounds: null  # [low, high], each a number or a list; null: those that it records, or ±1 if it fits, or its range
