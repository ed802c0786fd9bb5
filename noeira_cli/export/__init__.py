"""Writes policies in formats that run without noeira."""
