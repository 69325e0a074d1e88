"""Adaptive scaling in whole jobs."""

from __future__ import annotations

import math
import time
from typing import Any

from distributed.deploy.adaptive import Adaptive

from jobqueue_core.cluster.driver import Driver
from jobqueue_core.fleet.fleet import Fleet
from jobqueue_core.fleet.policy import MAX_JOBS
from jobqueue_core.fleet.roster import STAFFED


class JobAdaptive(Adaptive):
    """Takes Dask's estimate of the workers needed, and leaves the rest to the fleet."""

    def __init__(self, cluster: Any, **options: Any) -> None:
        self._times_too_many = 0
        super().__init__(cluster, **options)
        self.loop.add_callback(self.adapt)  # No need to sit out the first interval.

    @property
    def _fleet(self) -> Fleet:
        return self.cluster._fleet  # type: ignore[attr-defined, no-any-return]

    @property
    def _driver(self) -> Driver | None:
        return self.cluster._driver  # type: ignore[attr-defined, no-any-return]

    async def target(self) -> int:
        assert self._driver
        scheduler = self._driver.crew.scheduler
        needed: int = scheduler.adaptive_target(self.target_duration)
        if not scheduler.workers:  # Then Dask counts threads.
            return math.ceil(needed / (self.cluster._shape.threads or 1))  # type: ignore[attr-defined]
        if needed > len(scheduler.workers):
            return needed
        # "As many as now" includes jobs on their way out, and is no call for more.
        return min(needed, max(1, self._fleet.target) * self._fleet.policy.workers_per_job)

    async def adapt(self) -> None:
        if self._driver is None or self.state == "stopped":
            return
        fleet, crew = self._fleet, self._driver.crew
        per_job = fleet.policy.workers_per_job
        ceiling = int(min(self.maximum / per_job, MAX_JOBS))
        jobs = min(math.ceil(await self.safe_target() / per_job), ceiling)
        leave_first: list[str] = []
        if jobs >= fleet.target or crew.work_waits():
            # A place in a slow queue is worth too much to give up while work waits.
            jobs, self._times_too_many = max(jobs, fleet.target), 0
        else:
            self._times_too_many += 1
            if self._times_too_many < self.wait_count:
                jobs = fleet.target
            else:
                staffed = {job.key for job in fleet.roster.having(*STAFFED)}
                leave_first = [key for key in crew.idle_jobs(jobs * per_job) if key in staffed]
                jobs = min(fleet.target, max(jobs, len(staffed) - len(leave_first)))
        jobs = min(jobs, ceiling)
        if jobs != fleet.target:
            status = "up" if jobs > fleet.target else "down"
            self.log.append((time.time(), {"status": status, "n": jobs * per_job}))
            self._times_too_many = 0
            self._driver.wake()
        fleet.scale(jobs, ceiling, leave_first)
