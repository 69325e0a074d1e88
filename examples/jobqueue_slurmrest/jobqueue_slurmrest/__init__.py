"""Slurm through its REST API, as an example of a scheduler behind HTTP."""
