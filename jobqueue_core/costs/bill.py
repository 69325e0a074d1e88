"""Keeps a live cluster to its budget, adds up its report, and keeps a copy of that on disk."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Protocol

from distributed import Scheduler

from jobqueue_core.batch.template import JobTemplate
from jobqueue_core.costs import store
from jobqueue_core.costs.advice import Observations, with_advice
from jobqueue_core.costs.budget import SECONDS_PER_HOUR, Budget
from jobqueue_core.costs.history import History, Sample
from jobqueue_core.costs.meter import METERING, Meter
from jobqueue_core.costs.report import ClusterReport, PoolReport
from jobqueue_core.dask_features import Features
from jobqueue_core.errors import ConfigError, abbreviated
from jobqueue_core.fleet import Fleet
from jobqueue_core.host.clock import now
from jobqueue_core.host.executor import SerialExecutor
from jobqueue_core.options.fields import Limit, convert

_BETWEEN_READINGS = 1
# The seconds between two saves are this fraction of the cluster's age, within these bounds. That
# is what a crash can leave out of the report.
_SAVE_FRACTION, _FASTEST_SAVE, _SLOWEST_SAVE = 0.02, 2, 60
# Seconds that a close waits for the last save.
_TO_SAVE = 2


class Pool(Protocol):
    """What the bill needs to know of one kind of job."""

    name: str
    fleet: Fleet

    @property
    def template(self) -> JobTemplate: ...

    @property
    def adaptive(self) -> object: ...


class Bill:
    """The costs of all pools. It reads the workers once a second: call `review` more often."""

    def __init__(self, pools: Sequence[Pool], max_core_hours: float | None) -> None:
        self._pools = pools
        self._budget = Budget([pool.fleet for pool in pools], max_core_hours)
        self._meter = Meter(pool.template.pool_id for pool in pools)
        self._started_at = self._read_at = now()
        self._busy_core_seconds = dict.fromkeys(pools, 0.0)
        self._has_adapted: set[Pool] = set()
        self._history = History()
        self._folder = store.folder()
        self._files: SerialExecutor | None = None
        self._saving: asyncio.Future[None] | None = None
        self._saved_at = -math.inf
        self._is_saved = True
        self._final: ClusterReport | None = None

    async def start(self, scheduler: Scheduler, features: Features) -> None:
        if features.has(METERING):
            await self._meter.install(scheduler)

    @property
    def limit(self) -> float | None:
        """``max_core_hours``."""
        return self._budget.core_hours

    def set_limit(self, core_hours: object) -> None:
        try:
            limit = None if core_hours is None else convert(core_hours, Limit, ())
        except ValueError as problem:
            shown = abbreviated(core_hours)
            raise ConfigError(f"Cannot use max_core_hours={shown}: {problem}.") from None
        self._budget.set_limit(limit)

    def give_allowances(self, log: Callable[[int, str], None]) -> None:
        """Call it before any fleet decides."""
        for report in self._budget.review(now()):
            log(report.level, report.message)

    def core_hours_of(self, pool: Pool) -> float:
        return pool.fleet.spending(now()).core_seconds / SECONDS_PER_HOUR

    def review(self, name: str) -> None:
        if now() - self._read_at < _BETWEEN_READINGS:
            return
        self._read()
        if any(pool.fleet.summary().live_jobs for pool in self._pools):
            self._is_saved = False
        pause = max(_FASTEST_SAVE, min(_SAVE_FRACTION * (now() - self._started_at), _SLOWEST_SAVE))
        is_writing = self._saving is not None and not self._saving.done()
        if not self._is_saved and not is_writing and now() - self._saved_at >= pause:
            self._save(self.report(name))

    async def close(self, name: str) -> None:
        self._read()
        self._final = self._report(name, "closed")
        if any(pool.jobs_submitted for pool in self._final.pools.values()):
            await asyncio.wait([self._save(self._final)], timeout=_TO_SAVE)
        if self._files:
            self._files.close()

    def report(self, name: str) -> ClusterReport:
        return self._final or self._report(name, "running")

    def _read(self) -> None:
        self._meter.read()
        seconds, self._read_at = now() - self._read_at, now()
        held = busy = 0.0
        for pool in self._pools:
            cores = pool.fleet.spending(now()).cores_running
            threads = self._meter.readings[pool.template.pool_id].busy_threads
            in_use = min(cores, threads * _cores_per_thread(pool))
            self._busy_core_seconds[pool] += seconds * in_use
            held, busy = held + cores, busy + in_use
            if pool.adaptive:
                self._has_adapted.add(pool)
        self._history.add(Sample(self._read_at - self._started_at, held, busy))

    def _save(self, report: ClusterReport) -> asyncio.Future[None]:
        """On a thread of its own, so that no job waits for it."""
        if self._files is None:
            self._files = SerialExecutor("jobqueue report")
            self._files.submit(store.prune, self._folder)
        self._saved_at, self._is_saved = now(), True
        self._saving = self._files.run(store.save, report, self._folder)
        return self._saving

    def _report(self, name: str, state: str) -> ClusterReport:
        return ClusterReport(
            name=name,
            id=self._pools[0].template.pool_id,
            state=state,
            started_at=self._started_at,
            as_of=now(),
            max_core_hours=self.limit,
            pools={pool.name: self._pool_report(pool, state == "closed") for pool in self._pools},
            history=self._history.samples,
        )

    def _pool_report(self, pool: Pool, is_final: bool) -> PoolReport:
        job, policy, usage = pool.template.spec, pool.template.policy, pool.fleet.usage(now())
        readings = self._meter.readings[pool.template.pool_id]
        job_hours = usage.seconds_run / SECONDS_PER_HOUR
        core_hours = job_hours * policy.cores_per_job
        repeated_core_seconds = readings.repeated_seconds * _cores_per_thread(pool)
        asked = None if "memory" in job.user_settings else job.memory
        report = PoolReport(
            jobs_submitted=usage.submitted,
            jobs_started=usage.started,
            jobs_failed=usage.failed,
            core_hours=core_hours,
            gpu_hours=job_hours * job.gpus * job.nodes,
            queue_seconds=usage.seconds_queued / max(1, usage.submitted),
            longest_queue_seconds=usage.longest_wait,
            cpu_hours=readings.cpu_seconds / SECONDS_PER_HOUR,
            idle_core_hours=max(0, core_hours - self._busy_core_seconds[pool] / SECONDS_PER_HOUR),
            peak_memory=readings.job_peak // job.nodes or None,
            memory=int(asked or readings.worker_limit * pool.template.shape.processes) or None,
            tasks=readings.tasks,
            repeated_tasks=readings.repeated_tasks,
            repeated_core_hours=repeated_core_seconds / SECONDS_PER_HOUR,
        )
        observed = Observations(
            processes=pool.template.shape.processes,
            threads=pool.template.shape.threads,
            task_seconds=readings.task_seconds,
            worker_peak=readings.worker_peak,
            spilled=readings.spilled,
            deaths=readings.deaths + usage.failed,
            walltime=policy.walltime,
            longest_run=usage.longest_run,
            adapts=pool in self._has_adapted,
            is_final=is_final,
        )
        return with_advice(report, observed)


def _cores_per_thread(pool: Pool) -> float:
    threads = pool.template.shape.threads
    return (
        pool.template.policy.cores_per_job / (pool.template.shape.workers * threads)
        if threads
        else 1
    )
