"""Compiles a traced program for a GPU, as a few launches of generated Triton.

`builder` lays out the plan's sums and products. `nests` fits a job into registers, `jobs`, `expressions` and `barriers`
write it, and `source` joins a launch's jobs. `kernel` builds and launches that, and `verdict` tries it on the card.
"""
