"""What `noeira check-env` looks for. Training runs the audit on a user's task too."""
