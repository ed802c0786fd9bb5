"""Metrics for the server at NOEIRA_CLOUD_URL: live, or afterwards."""
