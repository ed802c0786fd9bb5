"""The kernel runner: one piece of eager PyTorch, run as it is, traced, compiled or captured."""
