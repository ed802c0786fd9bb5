# Event files in the run's tensorboard/ folder.
tensorboard:
  _target_: noeira_cli.report.trackers.TensorBoard
