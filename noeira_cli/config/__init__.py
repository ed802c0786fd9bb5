"""Turns arguments and YAML files into a validated config. Nothing is built here."""
