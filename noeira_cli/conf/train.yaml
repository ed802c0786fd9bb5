# Later entries win: the defaults, then what is tuned for this env and agent, then your own choices.
defaults:
  - _self_
  - trainer/default
  - env: half_cheetah
  - agent: sac
  - optional tuned: ${env}_${agent}
  - network: mlp
  - replay: uniform
  - trainer: null
  - logger: remote
  - experiment: null

seed: 0
device: auto  # auto, cpu, cuda or cuda:N
total_steps: 600_000  # like every count of steps, summed over all environments
run_dir: null  # a new folder under outputs/
resume: null  # a run folder or a checkpoint file
trust: false  # whether a resumed checkpoint may import the code that it names
