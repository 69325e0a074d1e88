"""Dask on Flux: ``make_cluster("flux", ...)``."""

from jobqueue_core import cluster_classes

__all__ = ["FluxCluster"]
__getattr__ = cluster_classes(__name__, FluxCluster="flux")
