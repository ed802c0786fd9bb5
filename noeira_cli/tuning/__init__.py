"""Searches for settings: those that learn best, and those that run fastest."""
