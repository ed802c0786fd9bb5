"""Recorded transitions: their files, their checks, and recording them."""
