# Weights & Biases.
wandb:
  _target_: noeira_cli.report.trackers.WeightsAndBiases
  project: null  # null: WANDB_PROJECT, or noeira
  entity: null
  group: null
  mode: null  # online or offline; null: WANDB_MODE, or online
