# Later entries win: the defaults, then what is tuned for this env and agent, then your own choices.
defaults:
  - _self_
  - trainer/default
  - network: mlp
  - replay: uniform
  - agent: sac  # it may choose another network and replay, and brings its own files from tuned/
  - env: half_cheetah  # after the agent: Hydra reads this list from its end, and the agent's files name the env
  - optional tuned: ${env}_${agent}
  - trainer: null
  - logger: remote
  - experiment: null

seed: 0
device: auto  # auto, cpu, cuda or cuda:N
total_steps: 600_000  # like every count of steps, summed over all environments
policies: null  # with many agents: each policy's tag and its agents; null: one for each of the task's groups
run_dir: null  # a new folder under outputs/
resume: null  # a run folder or a checkpoint file
trust: false  # whether a resumed checkpoint may import the code that it names
