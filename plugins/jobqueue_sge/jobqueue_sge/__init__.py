"""Dask on Grid Engine: ``make_cluster("sge", ...)``."""

from jobqueue_core import cluster_classes

__all__ = ["SGECluster"]
__getattr__ = cluster_classes(__name__, SGECluster="sge")
