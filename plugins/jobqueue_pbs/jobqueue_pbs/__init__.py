"""Dask on PBS Professional and OpenPBS: ``make_cluster("pbs", ...)``."""

from jobqueue_core import cluster_classes

__all__ = ["MoabCluster", "PBSCluster", "TorqueCluster"]
__getattr__ = cluster_classes(
    __name__, MoabCluster="moab", PBSCluster="pbs", TorqueCluster="torque"
)
