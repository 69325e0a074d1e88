"""Adaptive scaling of one pool, in whole jobs."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

from distributed.deploy.adaptive import Adaptive

from jobqueue_core.cluster.amounts import UNITS
from jobqueue_core.cluster.crew import Crew
from jobqueue_core.cluster.pool import Pool
from jobqueue_core.cluster.workload import Workload
from jobqueue_core.errors import ConfigError, suggest
from jobqueue_core.fleet.policy import MAX_JOBS
from jobqueue_core.fleet.roster import STAFFED

_OPTIONS = ("interval", "wait_count", "target_duration", "worker_key")


class JobAdaptive(Adaptive):
    """Estimates the workers needed, and leaves the rest to the fleet."""

    def __init__(self, cluster: Any, pool: Pool, pools: Sequence[Pool], **options: Any) -> None:
        self._pool, self._pools = pool, pools
        self._times_too_many = 0
        super().__init__(cluster, **options)
        self.loop.add_callback(self.adapt)  # No need to sit out the first interval.

    @property
    def ceiling(self) -> int:
        return int(min(self.maximum / self._pool.shape.workers, MAX_JOBS))

    async def target(self) -> int:
        pool = self._pool
        assert pool.driver
        scheduler = pool.driver.crew.scheduler
        if len(self._pools) > 1 or pool.shape.resources:
            return self._share_of_the_work(pool.driver.crew)
        needed: int = scheduler.adaptive_target(self.target_duration)
        if not scheduler.workers:  # Then Dask counts threads.
            return math.ceil(needed / (pool.shape.threads or 1))
        if needed > len(scheduler.workers):
            return needed
        # "As many as now" includes jobs on their way out, and is no call for more.
        return min(needed, max(1, pool.fleet.target) * pool.shape.workers)

    async def adapt(self) -> None:
        fleet, driver, per_job = self._pool.fleet, self._pool.driver, self._pool.shape.workers
        if driver is None or self.state == "stopped":
            return
        jobs = min(math.ceil(await self.safe_target() / per_job), self.ceiling)
        leave_first: list[str] = []
        if jobs >= fleet.target or (jobs and driver.crew.work_waits()):
            # A place in a slow queue is worth too much to give up while work waits.
            jobs, self._times_too_many = max(jobs, fleet.target), 0
        else:
            self._times_too_many += 1
            if self._times_too_many < self.wait_count:
                jobs = fleet.target
            else:
                staffed = {job.key for job in fleet.roster.having(*STAFFED)}
                leave_first = [key for key in driver.crew.idle_jobs() if key in staffed]
                jobs = min(fleet.target, max(jobs, len(staffed) - len(leave_first)))
        jobs = min(jobs, self.ceiling)
        if jobs != fleet.target:
            status = "up" if jobs > fleet.target else "down"
            self.log.append((time.time(), {"status": status, "n": jobs * per_job}))
            self._times_too_many = 0
            driver.wake()
        fleet.scale(jobs, self.ceiling, leave_first)

    def _share_of_the_work(self, crew: Crew) -> int:
        """Dask's own estimate is one number, and knows nothing of resources."""
        ours = 0.0
        for needs, (count, seconds) in Workload(crew.scheduler).by_needs().items():
            slots: float = min(count, math.ceil(seconds / self.target_duration))
            able = [p for p in self._pools if p.reach and p.shape.tasks_at_once(dict(needs))]
            plain = [pool for pool in able if not pool.shape.resources]
            # Pools of a fixed size are paid for anyway, so they count first.
            for pool in sorted(plain or able, key=lambda pool: pool.adaptive is not None):
                each = pool.shape.tasks_at_once(dict(needs))
                workers = min(slots / each, pool.reach * pool.shape.workers)
                slots -= workers * each
                ours += workers * (pool is self._pool)
        return max(math.ceil(ours), self._to_hold_results(crew))

    def _to_hold_results(self, crew: Crew) -> int:
        """Results may fill half of the memory of the workers that stay."""
        held, room_here, workers_here = crew.memory()
        staying = (p.driver for p in self._pools if p is not self._pool and p.fleet.target)
        others = [driver.crew.memory() for driver in staying if driver]
        beyond = 2 * held - sum(max(0, room - 2 * used) for used, room, _ in others)
        if beyond <= 0:
            return 0
        return math.ceil(workers_here * beyond / room_here) if room_here else 1


def adaptive_class(wanted: type[Adaptive]) -> type[JobAdaptive]:
    """A user's subclass keeps its own estimate of the target, and still scales in whole jobs."""
    if issubclass(JobAdaptive, wanted):
        return JobAdaptive
    return type(wanted.__name__, (wanted, JobAdaptive), {})


def checked_options(pool: Pool, options: dict[str, Any], *, stock: bool) -> dict[str, Any]:
    """With the bounds in workers of whole jobs, and on top of what the last call gave."""
    options, per_job = dict(options), pool.shape.workers
    least, most = (_take_bounds(options, side) for side in ("minimum", "maximum"))
    for name in options:
        # Dask's class swallows any keyword, and a misspelt maximum would be no maximum.
        if name not in _OPTIONS and (stock or name.startswith(("min", "max"))):
            known = [*_OPTIONS, *_bounds("minimum").values(), *_bounds("maximum").values()]
            raise ConfigError(f"adapt() has no option {name!r}.{suggest(name, known)}")
    options = pool.adapt_options | options
    if least:
        options["minimum"] = pool.amounts.at_least(least) * per_job
    if most:
        options["maximum"] = pool.amounts.at_most(most) * per_job
    if options.get("minimum", 0) > options.get("maximum", math.inf):
        raise ConfigError(
            f"In whole jobs of {per_job} workers, the minimum ({options['minimum']} workers) "
            f"is above the maximum ({options['maximum']})."
        )
    return options


def _bounds(side: str) -> dict[str, str]:
    return {unit: side if unit == "workers" else f"{side}_{unit}" for unit in UNITS}


def _take_bounds(options: dict[str, Any], side: str) -> dict[str, Any]:
    taken = {unit: options.pop(name, None) for unit, name in _bounds(side).items()}
    return {unit: amount for unit, amount in taken.items() if amount is not None}
