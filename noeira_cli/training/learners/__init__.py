"""What stands between the loop and an agent: its kernels, and the order in which they run."""
