# Taggers chase runners, in torch
name: tag
task: noeira_cli.envs.tasks.tag.Tag
num_envs: 64
physics: auto
max_episode_steps: 200
num_agents: 5
num_taggers: null  # null: a fifth of the agents
neighbours: 3  # an agent sees this many opponents, and as many teammates
area_per_agent: 5.0
tagger_speed: 0.1  # distance in a step
runner_speed: 0.1
catch_radius: 0.2
