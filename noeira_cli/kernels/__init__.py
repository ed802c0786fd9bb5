"""Runs a kernel, a no-argument method in plain PyTorch, eagerly, traced, compiled or as a CUDA graph."""
