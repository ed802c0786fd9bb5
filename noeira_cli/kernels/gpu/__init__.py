"""Compiles a traced program for a GPU, as a few launches of generated Triton.

`builder` lays out the plan's sums and products. `jobs` and `expressions` write each job, and `source` joins a launch's
jobs. `kernel` builds and launches that, and `verdict` tries it on the card.
"""
