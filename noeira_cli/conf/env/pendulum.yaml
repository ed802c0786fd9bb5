# Pendulum-v1, in torch
name: pendulum
task: noeira_cli.envs.tasks.classic.Pendulum
num_envs: 8
physics: auto
max_episode_steps: 200
