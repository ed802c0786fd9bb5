# Deep Q-learning, for discrete actions.
name: dqn
_target_: noeira_cli.agents.dqn.DQN
critic_lr: 5e-4
gamma: 0.99
batch_size: 128
epsilon: [[0, 1.0], [10_000, 0.04]]  # the share of random actions, by step
target_every: 128  # updates between copies to the target network
max_grad_norm: 10.0
double: false
dueling: false
