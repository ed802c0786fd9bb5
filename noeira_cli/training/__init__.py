"""The loop, the kernel runner, evaluation and checkpoints."""
