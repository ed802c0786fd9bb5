"""What robot tasks are built on: terms, servos, curricula, noise, delay and symmetry."""
