"""Runs jobs in processes of their own: on this machine, or through a cluster's queue."""
