"""What the pools of one cluster share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from distributed import Scheduler

from jobqueue_core.fleet import Cause
from jobqueue_core.results import Results
from jobqueue_core.tasks import Tasks


@dataclass(frozen=True, kw_only=True)
class ClusterContext:
    """What a pool's driver needs of the cluster as a whole."""

    scheduler: Scheduler
    tasks: Tasks
    results: Results
    can_watch_silence: bool
    log: Callable[[int, str], None]
    somebody_waits: Callable[[], bool]
    """Whether a call is waiting for workers."""
    job_leaves: Callable[[str, Cause], None]
    """Is told a job's key, and why its workers go."""
    before_step: Callable[[], None]
    after_step: Callable[[], None]
    close_cluster: Callable[[], object]
