"""Dask on Slurm: ``make_cluster("slurm", ...)``."""

from typing import Any

from jobqueue_core import cluster_classes

__all__ = ["SLURMCluster", "SLURMRunner"]
_cluster_class = cluster_classes(__name__, SLURMCluster="slurm")


def __getattr__(name: str) -> Any:
    if name == "SLURMRunner":
        from jobqueue_slurm.runner import SLURMRunner

        return SLURMRunner
    return _cluster_class(name)
