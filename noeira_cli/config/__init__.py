"""Composing, checking and building: the only code that sees a config."""
