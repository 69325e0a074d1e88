"""Dask on any scheduler with a DRMAA library: ``make_cluster("drmaa", ...)``."""

from jobqueue_core import cluster_classes

__all__ = ["DRMAACluster"]
__getattr__ = cluster_classes(__name__, DRMAACluster="drmaa")
