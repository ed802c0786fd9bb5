"""Finds the faults in a task."""
