"""Keeps a live cluster to its budget, adds up its report, and keeps a copy of that on disk."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from distributed import Scheduler
from distributed.scheduler import WorkerState

from jobqueue_core.batch.template import JobTemplate
from jobqueue_core.costs import store
from jobqueue_core.costs.advice import Observations, Waste, with_advice
from jobqueue_core.costs.budget import SECONDS_PER_HOUR, Budget, SchedulerJob
from jobqueue_core.costs.grants import grant_in
from jobqueue_core.costs.history import History, Sample
from jobqueue_core.costs.meter import METERING, Ending, Meter
from jobqueue_core.costs.report import SCHEDULER_JOB, ClusterReport, PoolReport, TaskReport
from jobqueue_core.costs.worker_metrics import own_peak_memory
from jobqueue_core.dask_features import Features
from jobqueue_core.errors import BudgetError, ConfigError, abbreviated
from jobqueue_core.fleet import Cause, Fleet, key_in
from jobqueue_core.host.clock import now
from jobqueue_core.host.executor import SerialExecutor
from jobqueue_core.options.fields import Limit, convert
from jobqueue_core.tasks import Death, Outgrown, Workload

_BETWEEN_READINGS = 1
# The seconds between two saves are this fraction of the cluster's age, within these bounds. That
# is what a crash can leave out of the report.
_SAVE_FRACTION, _FASTEST_SAVE, _SLOWEST_SAVE = 0.02, 2, 60
# Seconds that a close waits for the last save.
_TO_SAVE = 2
_WASTE_BY_CAUSE = {
    None: Waste.RELEASED,
    Cause.WALLTIME: Waste.WALLTIME,
    Cause.INTERRUPTION: Waste.INTERRUPTION,
    Cause.BUDGET: Waste.BUDGET,
    Cause.FAULT: Waste.CRASH,
}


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
        self._made_at = self._started_at = self._read_at = now()
        self._busy_core_seconds = dict.fromkeys(pools, 0.0)
        self._has_adapted: set[Pool] = set()
        self._history = History()
        self._folder = store.folder()
        self._files: SerialExecutor | None = None
        self._saving: asyncio.Future[None] | None = None
        self._saved_at = -math.inf
        self._is_saved, self._spent = True, 0.0
        self._final: ClusterReport | None = None
        self._earlier: ClusterReport | None = None
        self._saved_reason = ""
        self.why_it_rests = ""
        """Set before the close, if a later owner may go on."""

    async def start(self, scheduler: Scheduler, features: Features, workload: Workload) -> None:
        if features.has(METERING):
            await self._meter.install(scheduler, workload)

    def go_on_from(self, earlier: ClusterReport) -> None:
        """The report of a campaign's last owner."""
        self._earlier, self._started_at, self._is_saved = earlier, earlier.started_at, False
        self._history.samples = earlier.history
        self._history.add(Sample(now() - self._started_at, 0, 0))
        pools = [pool for name, pool in earlier.pools.items() if name != SCHEDULER_JOB]
        self._budget.earlier_core_hours = sum(pool.core_hours for pool in pools)

    @property
    def why_stopped(self) -> str:
        """Empty unless every pool that has a target has stopped submitting jobs."""
        summaries = [pool.fleet.summary() for pool in self._pools]
        if any(each.target and not each.stopped for each in summaries):
            return ""
        return next((s.stop_reason.message for s in summaries if s.stopped and s.stop_reason), "")

    @property
    def is_spent(self) -> bool:
        reasons = (pool.fleet.summary().stop_reason for pool in self._pools)
        return any(reason and reason.error is BudgetError for reason in reasons)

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

    def count_scheduler_job(self, job: SchedulerJob) -> None:
        self._budget.scheduler_job = job

    def ends_scheduler_job(self) -> bool:
        return self._budget.ends_scheduler_job(now())

    def job_leaves(self, key: str, cause: Cause) -> None:
        if ending := self._meter.endings.get(key):
            ending.cause = cause

    def worker_died(self, ws: WorkerState, death: Death) -> None:
        if death.of_memory:
            key = key_in(str(ws.name))
            self._meter.readings[key.partition("-")[0]].out_of_memory = True
            if ending := self._meter.endings.get(key):
                ending.out_of_memory = True

    def task_outgrew(self, outgrown: Outgrown) -> None:
        self._meter.kinds[outgrown.kind].outgrew(outgrown)

    def core_hours_of(self, pool: Pool) -> float:
        return pool.fleet.spending(now()).core_seconds / SECONDS_PER_HOUR

    def review(self, name: str) -> None:
        if now() - self._read_at < _BETWEEN_READINGS:
            return
        self._read()
        spent = sum(map(self.core_hours_of, self._pools))  # It may change after a job has ended.
        has_jobs = any(pool.fleet.summary().live_jobs for pool in self._pools)
        if (
            has_jobs
            or (self._budget.scheduler_job and self._budget.scheduler_job.cores)
            or spent != self._spent
        ):
            self._is_saved, self._spent = False, spent
        pause = max(_FASTEST_SAVE, min(_SAVE_FRACTION * (now() - self._made_at), _SLOWEST_SAVE))
        if self.why_stopped != self._saved_reason:
            self._is_saved, self._saved_reason, pause = False, self.why_stopped, 0
        is_writing = self._saving is not None and not self._saving.done()
        if not self._is_saved and not is_writing and now() - self._saved_at >= pause:
            self._save(self.report(name))

    async def close(self, name: str) -> None:
        self._read()
        self._final = self._report(
            name, "resting" if self.why_it_rests else "closed", self.why_it_rests
        )
        if self.why_it_rests or any(pool.jobs_submitted for pool in self._final.pools.values()):
            await asyncio.wait([self._save(self._final)], timeout=_TO_SAVE)
        if self._files:
            self._files.close()

    def report(self, name: str) -> ClusterReport:
        why = self.why_stopped
        return self._final or self._report(name, "stopped" if why else "running", why)

    def _read(self) -> None:
        self._meter.read()
        seconds, self._read_at = now() - self._read_at, now()
        held = busy = 0.0
        for pool in self._pools:
            readings = self._meter.readings[pool.template.pool_id]
            while readings.grants:  # The job's status file may be late, or never come.
                key, granted = readings.grants.popitem()
                pool.fleet.granted(key, *grant_in(granted))
            cores, threads = pool.fleet.spending(now()).cores_running, readings.busy_threads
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

    def _report(self, name: str, state: str, reason: str) -> ClusterReport:
        pools = {pool.name: self._pool_report(pool, state == "closed") for pool in self._pools}
        tasks = self._meter.kinds.reports()
        if earlier := self._earlier:
            pools |= {n: pools.get(n, PoolReport()).after(p) for n, p in earlier.pools.items()}
            tasks |= {n: tasks.get(n, TaskReport()).after(t) for n, t in earlier.tasks.items()}
        if (own := self._budget.scheduler_job) and not own.cores:
            pools[SCHEDULER_JOB] = own.others
        elif own:
            hours = (now() - own.started_at) / SECONDS_PER_HOUR
            pools[SCHEDULER_JOB] = PoolReport(
                jobs_submitted=1,
                jobs_started=1,
                core_hours=own.cores * hours,
                gpu_hours=own.gpus * hours,
                queue_seconds=own.queue_seconds,
                longest_queue_seconds=own.queue_seconds,
                cpu_hours=time.process_time() / SECONDS_PER_HOUR,
                peak_memory=own_peak_memory(),
            ).after(own.others)
        return ClusterReport(
            name=name,
            id=self._pools[0].template.pool_id,
            state=state,
            started_at=self._started_at,
            as_of=now(),
            max_core_hours=self.limit,
            pools=pools,
            history=self._history.samples,
            tasks=tasks,
            reason=reason,
        )

    def _pool_report(self, pool: Pool, is_final: bool) -> PoolReport:
        job, policy, usage = pool.template.spec, pool.template.policy, pool.fleet.usage(now())
        readings, shape = self._meter.readings[pool.template.pool_id], pool.template.shape
        core_hours = usage.core_seconds / SECONDS_PER_HOUR
        repeated_seconds: dict[Waste, float] = dict.fromkeys(Waste, 0)
        for ending, seconds in list(readings.repeated_seconds.items()):
            repeated_seconds[_waste_of(ending)] += seconds
        repeated_core_seconds = sum(repeated_seconds.values()) * _cores_per_thread(pool)
        asked = None if "memory" in job.user_settings else job.memory
        report = PoolReport(
            jobs_submitted=usage.submitted,
            jobs_started=usage.started,
            jobs_failed=usage.failed,
            core_hours=core_hours,
            gpu_hours=usage.gpu_seconds / SECONDS_PER_HOUR,
            queue_seconds=usage.seconds_queued / max(1, usage.submitted),
            longest_queue_seconds=usage.longest_wait,
            cpu_hours=readings.cpu_seconds / SECONDS_PER_HOUR,
            idle_core_hours=max(0, core_hours - self._busy_core_seconds[pool] / SECONDS_PER_HOUR),
            peak_memory=readings.job_peak or None,
            memory=int(asked or readings.worker_limit * shape.processes) or None,
            tasks=readings.tasks,
            failed_tasks=readings.failed_tasks,
            repeated_tasks=readings.repeated_tasks,
            repeated_core_hours=repeated_core_seconds / SECONDS_PER_HOUR,
        )
        granted = pool.fleet.spending(now()).cores_per_job
        observed = Observations(
            processes=shape.processes,
            threads=shape.threads,
            task_seconds=readings.task_seconds,
            worker_peak=readings.worker_peak,
            spilled=readings.spilled,
            deaths=readings.deaths + len(readings.unfinished) + usage.failed,
            out_of_memory=readings.out_of_memory,
            left_to_other_pools=self._meter.kinds.always_moved_for(),
            repeated_seconds=repeated_seconds,
            walltime=policy.walltime,
            longest_run=usage.longest_run,
            cores_granted=granted // shape.nodes if granted > policy.cores_per_job else None,
            set_otherwise=[
                *job.user_settings,
                *(["memory"] if getattr(job.options, "job_mem", None) else []),
            ],
            adapts=pool in self._has_adapted,
            is_final=is_final,
        )
        return with_advice(report, observed)


def _waste_of(ending: Ending) -> Waste:
    if ending.out_of_memory:
        return Waste.MEMORY
    return _WASTE_BY_CAUSE.get(ending.cause, Waste.NO_TIME_TO_MOVE)


def _cores_per_thread(pool: Pool) -> float:
    """Of those that it asked for. Cores that the site adds have no thread, and are idle."""
    shape = pool.template.shape
    if not shape.threads:
        return 1
    return pool.template.policy.cores_per_job / (shape.workers * shape.threads)
