"""One job, from a validated config to its summary. `train.py` has the steps in order."""
