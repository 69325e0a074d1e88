"""A cluster that another process runs: starting it, finding it, steering it and ending it.

The process that holds a cluster is its *owner*. Any other process holds a handle,
`RunningCluster`, whose calls the owner's `Service` answers through the Dask scheduler's port.

To detach, a caller packs its options into an order, and starts one background process. That is the
owner itself or, with ``scheduler_job``, a monitor that submits the owner as a job and follows it.
If that job ends by itself, ``scheduler_job/`` submits the next, and ``campaign/`` lets it go on.
All three meet only in a private folder, ``files.py``. With ``submit_host``, the caller's part is
done over there, by ``over_ssh.py``.
"""

from typing import TYPE_CHECKING

from jobqueue_core.detached.claims import held_by_this_process
from jobqueue_core.detached.listing import (
    cluster_logs,
    resting_campaigns,
    scheduler_jobs,
    status_of,
    tidy_up,
)
from jobqueue_core.detached.over_ssh import answer_over_ssh
from jobqueue_core.detached.places import options_if_detached, place_of, stop_through_files
from jobqueue_core.detached.scheduler_job.monitor import run_monitor
from jobqueue_core.lazy import on_first_use

if TYPE_CHECKING:
    from jobqueue_core.detached.handle import RunningCluster, discover, handle_on_detached
    from jobqueue_core.detached.owner import run_owner
    from jobqueue_core.detached.service import CampaignHooks, Served, Service
else:
    __getattr__ = on_first_use(
        __name__,
        RunningCluster="handle",
        discover="handle",
        handle_on_detached="handle",
        run_owner="owner",
        CampaignHooks="service",
        Served="service",
        Service="service",
    )

__all__ = [
    "CampaignHooks",
    "RunningCluster",
    "Served",
    "Service",
    "answer_over_ssh",
    "cluster_logs",
    "discover",
    "handle_on_detached",
    "held_by_this_process",
    "options_if_detached",
    "place_of",
    "resting_campaigns",
    "run_monitor",
    "run_owner",
    "scheduler_jobs",
    "status_of",
    "stop_through_files",
    "tidy_up",
]
