"""Describes observations, and holds batches of them."""
