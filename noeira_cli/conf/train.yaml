# Later entries win. The agent's table in tuned/ wins over the built-in groups, and your own settings over that.
defaults:
  - _self_
  - trainer/default
  - network: mlp
  - replay: uniform
  - agent: sac  # it may choose another network and replay
  - env: half_cheetah
  - trainer: null
  - logger: remote
  - experiment: null

seed: 0
device: auto  # auto, cpu, cuda or cuda:N
total_steps: 600_000  # like every count of steps, summed over all environments
tuned: auto  # the entry to take from that table: auto for the env's, a task's name, or null for only its `default`
policies: null  # with many agents: each policy's tag and its agents; null: one for each of the task's groups
run_dir: null  # a new folder under outputs/
resume: null  # a run folder or a checkpoint file; auto: start or continue the run in run_dir
init_from: null  # a run or a checkpoint whose weights and normalisers a new run starts from
init_only: null  # actor: take only its actor and normaliser; null: all, unless another agent trained it and only those fit
dataset: null  # transitions to learn from: an .npz or .hdf5 file, a run, or minari:ID
name: null  # these three are for noeira runs, noeira compare and the trackers
tags: []
note: null
trust: false  # whether a resumed checkpoint may import the code that it names
