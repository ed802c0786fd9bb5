"""Scores, films and records a policy."""
