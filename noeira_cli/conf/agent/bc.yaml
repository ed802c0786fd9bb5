# Behaviour cloning from a dataset, for any actions.
name: bc
_target_: noeira_cli.agents.bc.BC
actor_lr: 1e-3
batch_size: 256
