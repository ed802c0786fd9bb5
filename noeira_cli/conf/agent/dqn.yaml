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
use_rnn: false  # an LSTM before the other networks
rnn_size: 64
bptt_horizon: 16  # the steps of each sampled sequence that are trained on
burn_in: 8  # and those before them, which only warm its state up
