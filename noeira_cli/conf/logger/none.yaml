# Only the run's own metrics.jsonl.
{}
