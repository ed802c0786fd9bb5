"""Arguments and YAML in, checked settings out. Nothing is built here."""
