# Proximal Policy Optimization, for any actions, and for one agent or many.
defaults:
  - _self_
  - override /network@_global_.network: small_tanh
  - override /replay@_global_.replay: rollout

name: ppo
_target_: noeira_cli.agents.ppo.PPO
batch_size: auto  # auto: environments x agents x bptt_horizon
bptt_horizon: 64  # or auto: batch_size / (environments x agents)
minibatch_size: auto  # auto: an eighth of the batch
max_minibatch_size: 32_768  # above this, gradients are accumulated
update_epochs: 10
gamma: 0.99
gae_lambda: 0.95
clip_coef: 0.2
vf_coef: 0.5
vf_clip_coef: null  # null: values are not clipped
ent_coef: 0.0
vtrace_rho_clip: null  # null: no correction
vtrace_c_clip: null
prio_alpha: 0.0  # 0: no priorities
prio_beta0: 0.2
optimizer: adam  # or muon, whose momentum is adam_beta1
learning_rate: 3e-4
anneal_lr: true  # along a cosine, over total_steps, unless learning_rate is a schedule
min_lr_ratio: 0.0
adam_beta1: 0.9
adam_beta2: 0.999
adam_eps: 1e-5
max_grad_norm: 0.5
use_rnn: false  # an LSTM between the network and the two heads
rnn_size: 128
shared_encoder: false  # one network under both heads, as with an LSTM
initial_log_std: 0.0
normalize_reward: true  # by the running deviation of the discounted return
cpu_offload: false  # keep the rollout's observations on the host
