"""Data-parallel training: the processes of one run, and how they find and watch each other."""
