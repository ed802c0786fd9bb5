"""What `locomotion` and `joystick` work out about a robot from its model alone."""
