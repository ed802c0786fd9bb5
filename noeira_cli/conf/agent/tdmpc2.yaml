# TD-MPC2: plans in a learned latent model, for continuous actions.
defaults:
  - _self_
  - override /network@_global_.network: tdmpc2_5m
  - override /replay@_global_.replay: sequence

name: tdmpc2
_target_: noeira_cli.agents.tdmpc2.TDMPC2
learning_rate: 3e-4
encoder_lr_scale: 0.3
gamma: null  # null: 1 - 5 / the episode's length, within 0.95 and 0.995
tau: 0.01
batch_size: 256
horizon: 3  # of plans, and of the sequences that the model learns from
rho: 0.5  # each later step's losses count this much less
consistency_coef: 20.0
reward_coef: 0.1
value_coef: 0.1
termination_coef: 1.0
entropy_coef: 1e-4
max_grad_norm: 20.0
episodic: ${oc.select:env.terminate_when_unhealthy,true}  # whether it predicts terminations
iterations: null  # null: 6, or 8 with 20 action dimensions or more
num_samples: 512
num_elites: 64
num_pi_trajs: 24  # of the samples, those that the policy prior suggests
temperature: 0.5
min_std: 0.05
max_std: 2.0
