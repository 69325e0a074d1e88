"""Dask on PBS Professional and OpenPBS: ``make_cluster("pbs", ...)``."""
