"""Many jobs from one command: multiruns, here or on a cluster, and the searches for good and for fast settings."""
