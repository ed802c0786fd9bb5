# Runs of agent.horizon steps, for TD-MPC2.
name: sequence
_target_: noeira_cli.replay.sequence.SequenceReplay
capacity: 1_000_000
