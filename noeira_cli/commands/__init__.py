"""One module per sub-command, each with a `main(argv)` that returns the exit status."""
