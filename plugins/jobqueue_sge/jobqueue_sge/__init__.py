"""Dask on Grid Engine: ``make_cluster("sge", ...)``."""
