"""Layers, policy heads, the optimiser and schedules."""
