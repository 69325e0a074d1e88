"""Dask on Cobalt: ``make_cluster("cobalt", ...)``."""
