"""The DeepMind Control Suite, on the models of the installed dm-control package."""
