"""The cluster that users hold, its pools, and the wiring between all other subjects.

`JobqueueCluster` runs a Dask scheduler in this process, and has a `Pool` for each kind of job. A
pool has a fleet, which decides, and a driver: the one task that tells the fleet what happens and
carries out what it decides. ``wiring.py`` sets up the subjects that the pools share.
"""

from typing import TYPE_CHECKING

from jobqueue_core.lazy import on_first_use

if TYPE_CHECKING:
    from jobqueue_core.cluster.cluster import JobqueueCluster
    from jobqueue_core.cluster.explaining import Explainer
    from jobqueue_core.cluster.group import PoolNames
    from jobqueue_core.cluster.network import addresses, scheduler_keywords
    from jobqueue_core.cluster.pool import write_inputs
    from jobqueue_core.cluster.setup import handle_if_detached
else:
    __getattr__ = on_first_use(
        __name__,
        JobqueueCluster="cluster",
        Explainer="explaining",
        handle_if_detached="setup",
        PoolNames="group",
        addresses="network",
        scheduler_keywords="network",
        write_inputs="pool",
    )

__all__ = [
    "Explainer",
    "JobqueueCluster",
    "PoolNames",
    "addresses",
    "handle_if_detached",
    "scheduler_keywords",
    "write_inputs",
]
