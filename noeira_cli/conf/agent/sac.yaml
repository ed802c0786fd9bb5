# Soft Actor-Critic, for continuous actions.
name: sac
_target_: noeira_cli.agents.sac.SAC
actor_lr: 3e-4
critic_lr: 3e-4
alpha_lr: 3e-4  # 0 holds the temperature at initial_alpha
gamma: 0.99
tau: 0.005
batch_size: 256
initial_alpha: 0.2
target_entropy: null  # null: minus the number of action dimensions
