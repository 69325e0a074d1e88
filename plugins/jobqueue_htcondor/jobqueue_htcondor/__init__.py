"""Dask on HTCondor: ``make_cluster("htcondor", ...)``."""

from jobqueue_core import cluster_classes

__all__ = ["HTCondorCluster"]
__getattr__ = cluster_classes(__name__, HTCondorCluster="htcondor")
