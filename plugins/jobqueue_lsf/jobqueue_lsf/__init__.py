"""Dask on LSF: ``make_cluster("lsf", ...)``."""

from jobqueue_core import cluster_classes

__all__ = ["LSFCluster"]
__getattr__ = cluster_classes(__name__, LSFCluster="lsf")
