# Streams to NOEIRA_CLOUD_URL if it is set. The default.
remote:
  _target_: noeira_cli.report.remote.live.RemoteLogger
