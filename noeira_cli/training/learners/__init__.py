"""Learners connect an agent to the loop: they define its kernels and the order in which they run."""
