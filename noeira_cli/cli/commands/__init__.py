"""One module for each sub-command, with a `main(argv)` that returns the exit status."""
