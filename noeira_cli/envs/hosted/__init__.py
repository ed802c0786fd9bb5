"""Environments that step in Python, one at a time: Gymnasium's and PettingZoo's.

Only `task` imports torch, so that a worker process starts quickly.
"""
