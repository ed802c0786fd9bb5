"""Layers, policy heads and optimisers."""
