# CartPole-v1, in torch
name: cartpole
task: noeira_cli.envs.tasks.classic.CartPole
num_envs: 8
physics: auto
max_episode_steps: 500
terminate_when_unhealthy: true
