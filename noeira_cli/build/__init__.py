"""Checked settings in, objects out: environments, learners, the engine, loggers and trained policies."""
