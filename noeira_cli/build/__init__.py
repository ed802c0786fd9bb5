"""Builds objects from a validated config: environments, learners, the engine, loggers and trained policies."""
