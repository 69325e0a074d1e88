"""Sets up the parts that follow a cluster's tasks."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from distributed import Scheduler

from jobqueue_core.batch.explain import Evidence
from jobqueue_core.dask_features import Features
from jobqueue_core.tasks.blame import EXCUSING, Blame
from jobqueue_core.tasks.deaths import Deaths
from jobqueue_core.tasks.walltimes import COUNTING_ATTEMPTS, Walltimes
from jobqueue_core.tasks.workload import QUEUES, QueueWorkload, Workload


class Tasks:
    """The tasks of one Dask scheduler, whichever pool they run in."""

    def __init__(
        self,
        scheduler: Scheduler,
        features: Features,
        pool_ids: list[str],
        evidence_of: Callable[[str], Awaitable[Evidence]],
        warn: Callable[[str], None],
        on_out_of_memory: Callable[[str], None],
    ) -> None:
        """``evidence_of`` reads a job's logs. It and ``on_out_of_memory`` take that job's key."""
        self.workload = workload = (QueueWorkload if features.has(QUEUES) else Workload)(scheduler)
        deaths = Deaths(scheduler, evidence_of, on_out_of_memory)
        self.blame = Blame(scheduler, workload, pool_ids, deaths)
        if features.has(EXCUSING):
            self.blame.install()
        can_count = features.has(COUNTING_ATTEMPTS)
        self.walltimes = Walltimes(scheduler, workload, warn) if can_count else None
