# Twin-delayed DDPG, for continuous actions.
name: td3
_target_: noeira_cli.agents.td3.TD3
actor_lr: 3e-4
critic_lr: 3e-4
gamma: 0.99
tau: 0.005
batch_size: 256
exploration_noise: 0.1  # like the next two, in units of the action bound
target_noise: 0.2
target_noise_clip: 0.5
actor_delay: 2  # updates for each move of the actor and the targets
critics: 2
use_rnn: false  # an LSTM before the other networks
rnn_size: 64
bptt_horizon: 16  # the steps of each sampled sequence that are trained on
burn_in: 8  # and those before them, which only warm its state up
