# A ring of transitions on the learner's device, sampled uniformly.
name: uniform
_target_: noeira_cli.replay.uniform.UniformReplay
capacity: 1_000_000
n_step: 1  # the steps that a transition spans
