"""Dask on LSF: ``make_cluster("lsf", ...)``."""
