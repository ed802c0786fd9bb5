"""A run's output: displays, metric loggers, comparisons and videos."""
