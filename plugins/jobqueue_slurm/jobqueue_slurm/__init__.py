"""Dask on Slurm: ``make_cluster("slurm", ...)``."""
