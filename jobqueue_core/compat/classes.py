"""Cluster classes by name, such as ``jobqueue_slurm.SLURMCluster``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jobqueue_core.compat.jobs import job_class


def cluster_classes(module: str, **schedulers: str) -> Callable[[str], Any]:
    """A module ``__getattr__`` that offers a class for each scheduler.

    ``__getattr__ = cluster_classes(__name__, ToyCluster="toy")``. The classes are made on first
    use, so that importing a plugin does not import distributed.
    """

    @functools.cache
    def attribute(name: str) -> Any:
        if name.endswith("Job") and (scheduler := schedulers.get(f"{name[:-3]}Cluster")):
            return job_class(scheduler)
        if name not in schedulers:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        from jobqueue_core.compat.cluster import NamedCluster, describe
        from jobqueue_core.compat.defaults import add_config_defaults

        add_config_defaults()
        doc = describe(name, schedulers[name])
        members = {"scheduler_name": schedulers[name], "__module__": module, "__doc__": doc}
        return type(name, (NamedCluster,), members)

    return attribute
