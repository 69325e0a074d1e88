"""Dask on Cobalt: ``make_cluster("cobalt", ...)``."""

from jobqueue_core import cluster_classes

__all__ = ["CobaltCluster"]
__getattr__ = cluster_classes(__name__, CobaltCluster="cobalt")
