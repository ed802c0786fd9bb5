# FlashSAC: SAC with normalised residual networks and a categorical critic.
defaults:
  - _self_
  - override /network@_global_.network: flashsac
  - override /replay@_global_.replay: recency

name: flashsac
_target_: noeira_cli.agents.flashsac.FlashSAC
lr: 3e-4  # of the actor, the critics and alpha
final_lr_ratio: 0.5  # lr falls to this share by total_steps, along a cosine, unless it is a schedule itself
gamma: 0.99
tau: 0.01
batch_size: 512
alpha: auto  # auto: tuned from initial_alpha; or a number or a schedule. It is in units of scaled rewards
initial_alpha: 0.01
target_std: 0.15  # alpha is tuned towards the entropy of a Gaussian with this deviation
actor_delay: 2  # updates for each of the actor's
critics: 2
atoms: 101
project_weights: true
max_noise_hold: 16  # the most steps for which exploration keeps its noise; 1: fresh noise at every step
max_noise_seconds: null  # also limits that in simulated time. A task with no control period then gets fresh noise
