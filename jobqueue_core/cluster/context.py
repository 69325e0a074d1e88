"""What the pools of one cluster share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from distributed import Scheduler

from jobqueue_core.dask_features import Features
from jobqueue_core.results.drainer import Drainer
from jobqueue_core.results.parking import Parking
from jobqueue_core.tasks.blame import Blame
from jobqueue_core.tasks.progress import Progress
from jobqueue_core.tasks.walltimes import WalltimeRetries
from jobqueue_core.tasks.workload import Workload


@dataclass(frozen=True, kw_only=True)
class ClusterContext:
    """What a pool's driver needs of the cluster as a whole."""

    scheduler: Scheduler
    features: Features
    workload: Workload
    drainer: Drainer
    parking: Parking
    blame: Blame
    retries: WalltimeRetries
    progress: Progress
    log: Callable[[int, str], None]
    somebody_waits: Callable[[], bool]
    """Whether a call is waiting for workers."""
    jobs_are_wanted: Callable[[], bool]
    """False once every pool is scaled to zero."""
    before_step: Callable[[], None]
    after_step: Callable[[], None]
    close_cluster: Callable[[], object]
