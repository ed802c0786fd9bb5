"""Sends metrics to the server at NOEIRA_CLOUD_URL, during a run or afterwards."""
