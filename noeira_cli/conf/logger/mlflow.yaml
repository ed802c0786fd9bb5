# MLflow, local or on a server.
mlflow:
  _target_: noeira_cli.report.trackers.MLflow
  tracking_uri: null  # null: MLFLOW_TRACKING_URI, or MLflow's local default
  experiment: null  # null: MLFLOW_EXPERIMENT_NAME, or noeira
