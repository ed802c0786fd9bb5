# Soft Actor-Critic, for continuous actions.
name: sac
_target_: noeira_cli.agents.sac.SAC
actor_lr: 3e-4
critic_lr: 3e-4
alpha_lr: 3e-4
gamma: 0.99
tau: 0.005
batch_size: 256
alpha: auto  # auto: tuned from initial_alpha towards target_entropy; or a number or a schedule
initial_alpha: 0.2
target_entropy: null  # null: minus the number of action dimensions
actor_delay: 1  # updates for each of the actor's
critics: 2
target_critics: 2  # the target takes the minimum of this many, drawn at random
actor_q: min  # or mean, over all the critics
use_rnn: false  # an LSTM before the other networks
rnn_size: 64
bptt_horizon: 16  # the steps of each sampled sequence that are trained on
burn_in: 8  # and those before them, which only warm its state up
