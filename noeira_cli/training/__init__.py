"""The training loop, and what it calls to collect experience, learn and evaluate."""
