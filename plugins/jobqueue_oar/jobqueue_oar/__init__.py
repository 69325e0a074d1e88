"""Dask on OAR: ``make_cluster("oar", ...)``."""

from jobqueue_core import cluster_classes

__all__ = ["OARCluster"]
__getattr__ = cluster_classes(__name__, OARCluster="oar")
