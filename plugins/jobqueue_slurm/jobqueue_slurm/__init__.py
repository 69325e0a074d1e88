"""Dask on Slurm: ``make_cluster("slurm", ...)``."""

from jobqueue_core import cluster_classes

__all__ = ["SLURMCluster"]
__getattr__ = cluster_classes(__name__, SLURMCluster="slurm")
