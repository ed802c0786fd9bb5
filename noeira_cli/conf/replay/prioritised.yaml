# Sampled by the size of each transition's TD error.
name: prioritised
_target_: noeira_cli.replay.prioritised.PrioritisedReplay
capacity: 1_000_000
n_step: 1  # the steps that a transition spans
alpha: 0.6  # 0 samples uniformly
beta: [[0, 0.4], ["${total_steps}", 1.0]]  # how fully the losses' weights undo the bias
