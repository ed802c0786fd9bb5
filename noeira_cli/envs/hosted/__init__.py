"""Environments that step in Python, one at a time: Gymnasium's and PettingZoo's.

Only `task` and `pool` may import torch. A worker process imports neither, so that it starts quickly.
"""
