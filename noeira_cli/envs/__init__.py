"""Batched environments: tasks, physics, time limits and automatic resets."""
