"""A run on disk: its folder, checkpoints and summary, and how it is resumed."""
