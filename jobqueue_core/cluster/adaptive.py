"""Estimates how many workers a pool, or a group, needs. The fleet decides what to do about it."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

from distributed.deploy.adaptive import Adaptive

from jobqueue_core.cluster.group import review_shares, slots
from jobqueue_core.cluster.pool import Pool
from jobqueue_core.cluster.supplies import name_of, supplies_of
from jobqueue_core.fleet import MAX_JOBS, Estimate
from jobqueue_core.tasks import Share, shares_of

# As in Dask's own estimate, results may fill half of the memory of the workers that stay.
_MEMORY_PER_BYTE_OF_RESULTS = 2


class JobAdaptive(Adaptive):
    """What ``adapt()`` returns: Dask's class, counting in whole jobs."""

    def __init__(self, cluster: Any, pool: Pool, pools: Sequence[Pool], **options: Any) -> None:
        """For a group, ``pool`` is its first, in whose workers the target is counted."""
        self._pool, self._pools = pool, pools
        self._shares: dict[str, Share] = {}
        super().__init__(cluster, **options)
        self.loop.add_callback(self.adapt)  # No need to sit out the first interval.

    async def target(self) -> int:
        pool = self._pool
        assert pool.driver
        workload = pool.driver.workload
        load = workload.by_needs() if len(self._pools) > 1 or workload.has_needs() else None
        self._shares = {}
        if load is not None:  # Dask's own estimate is one number, and knows nothing of resources.
            supplies = supplies_of(self._pools, pool.driver.tasks)
            self._shares = shares_of(load, supplies, self.target_duration)
            return max(math.ceil(self._shares[name_of(pool.group)].workers), self._for_results())
        needed = workload.dasks_estimate(self.target_duration)
        if not workload.workers:
            return math.ceil(needed / (pool.shape.threads or 1))
        if needed > workload.workers:
            return needed
        # "As many as now" includes jobs on their way out, and is no call for more.
        return min(needed, max(1, pool.target) * pool.shape.workers)

    async def adapt(self) -> None:
        pool, driver = self._pool, self._pool.driver
        if driver is None or self.state == "stopped":
            return
        if pool.shared:
            await self._adapt_group()
            return
        jobs = math.ceil(await self.safe_target() / pool.shape.workers)
        before = pool.target
        # Both visit every worker, and matter only if there may be too many.
        work_waits = jobs < before and self._work_waits()
        idle_jobs = driver.workers.idle_jobs() if jobs < before else ()
        estimate = Estimate(
            jobs=jobs,
            ceiling=pool.jobs_within(self.maximum),
            wait_count=self.wait_count,
            work_waits=work_waits,
            idle_jobs=idle_jobs,
        )
        pool.fleet.adapt(estimate)
        self._spare_jobs(jobs)
        if pool.target != before:
            self._note_change(before * pool.shape.workers, pool.target * pool.shape.workers)
            driver.wake()

    def stop(self, *args: Any, **kwargs: Any) -> None:
        if self._pool.driver:
            self._pool.driver.tasks.spare(self._pool.name, ())
        super().stop(*args, **kwargs)

    @property
    def _share(self) -> Share | None:
        return self._shares.get(name_of(self._pool.group))

    async def _adapt_group(self) -> None:
        wanted = math.ceil(await self.target() * slots(self._pool))
        group, shared = self._pool.group, self._pool.shared
        if not shared or self.state == "stopped":  # A user's own target() may have taken a while.
            return
        drivers = [pool.driver for pool in group if pool.driver]
        members = [pool.member for pool in group if pool.member]
        ceiling = int(max(min(each.most, MAX_JOBS) * each.size for each in members))
        own = [self._jobs_of_only(pool) for pool in group]
        wanted += sum(jobs * each.size for jobs, each in zip(own, members, strict=True))
        if wanted > ceiling:  # They may queue for long, and the other tasks go on meanwhile.
            own = [math.ceil(jobs * ceiling / wanted) for jobs in own]
        before = shared.needed[0]
        shrinks = wanted / members[0].size < before
        estimate = Estimate(
            jobs=wanted,
            ceiling=ceiling,
            wait_count=self.wait_count,
            work_waits=shrinks and self._work_waits(),
            idle_jobs=[key for d in drivers for key in d.workers.idle_jobs()] if shrinks else (),
        )
        shared.adapt(estimate)
        shared.reserve(own, (key for d in drivers for key in d.workers.least_busy_first()))
        review_shares(group)
        if (after := shared.needed[0]) != before:
            self._note_change(before * group[0].shape.workers, after * group[0].shape.workers)

    def _jobs_of_only(self, pool: Pool) -> int:
        """For the tasks that fit it, but not every pool of its list."""
        return math.ceil(self._shares.get(pool.name, Share()).workers / pool.shape.workers)

    def _note_change(self, before: float, workers: float) -> None:
        status = "up" if workers > before else "down"
        self.log.append((time.time(), {"status": status, "n": math.ceil(workers)}))

    def _work_waits(self) -> bool:
        """For this pool's workers, and not only for another's."""
        assert self._pool.driver
        is_ours = self._share is None or self._share.work_waits or self._share.has_plain_tasks
        return is_ours and self._pool.driver.workload.work_waits()

    def _spare_jobs(self, needed: int) -> None:
        """Plain tasks would keep busy, for ever, the jobs that were asked for other tasks."""
        driver, share = self._pool.driver, self._share
        assert driver
        keys = []
        if share and not share.has_plain_tasks and driver.workload.workers > driver.workers.count:
            keys = driver.workers.least_busy_first()[: -needed or None]
        driver.tasks.spare(
            self._pool.name, (ws for key in keys for ws in driver.workers.of_job(key))
        )

    def _for_results(self) -> int:
        """How many must stay to hold the results for which other pools have no room."""
        results = limit = 0
        workers = spare = 0.0
        for pool in self._pools:
            if not pool.driver:
                continue
            memory = pool.driver.workers.memory()
            if pool in self._pool.group:
                results, limit = results + memory.results, limit + memory.limit
                workers += memory.workers * slots(pool) / slots(self._pool)
            elif pool.target:
                spare += max(0, memory.limit - _MEMORY_PER_BYTE_OF_RESULTS * memory.results)
        needed = _MEMORY_PER_BYTE_OF_RESULTS * results - spare
        if needed <= 0:
            return 0
        return math.ceil(workers * needed / limit) if limit else 1


def adaptive_class(wanted: type[Adaptive]) -> type[JobAdaptive]:
    """A user's subclass keeps its own estimate of the target, and still scales in whole jobs."""
    if issubclass(JobAdaptive, wanted):
        return JobAdaptive
    return type(wanted.__name__, (wanted, JobAdaptive), {})
