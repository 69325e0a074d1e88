"""What one fleet spends, and how it keeps to the allowance that the cluster's budget gives it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from jobqueue_core.fleet.actions import Cause
from jobqueue_core.fleet.deadlines import DrainSchedule
from jobqueue_core.fleet.early import EarlyJobs
from jobqueue_core.fleet.failures import StopReason
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.scaling import Scaler
from jobqueue_core.fleet.states import HAS_WORKERS, RETIRING, Phase
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.fleet.usage import UsageTracker
from jobqueue_core.model import JobState

# Schedulers round a walltime up to this many seconds.
_MINUTE = 60
# Jobs that ask for no walltime are given one only below this: the queue might refuse a longer one.
_SAFE_WALLTIME = 3600
# Unless jobs are seen to get what they ask for, one may get whole nodes of this many cores.
_LARGEST_NODE = 256
# With room for fewer than this many times the jobs in the queue, their starts are polled for often.
_LITTLE_ROOM = 6
_LEAVING = (Phase.EXPIRING, *RETIRING)
_SPENT = "max_core_hours is spent"


@dataclass(frozen=True, kw_only=True)
class Spending:
    """What one fleet has cost, and is about to."""

    core_seconds: float
    promised: float
    """The core-seconds that jobs on their way out may yet take, beside their replacements."""
    allotted: float
    """The core-seconds that the other jobs have asked for, and not yet used."""
    cores_allotted: int
    cores_running: int
    cores_wanted: int
    cores_asked: int
    """The same with second tries, and at least one job's."""
    cores_per_job: int
    cores_at_risk: int
    """The most that one job in the queue may turn out to have."""
    jobs_queued: int
    poll_interval: float
    parking_seconds: float
    has_jobs: bool
    has_workers: bool


class Cutoff(NamedTuple):
    """The latest terms for any drain, since the budget or the cluster ends."""

    finish_by: float
    leave_by: float
    cancel_by: float
    """When jobs that have not exited are cancelled."""


@dataclass(frozen=True)
class Allowance:
    """What one fleet may do."""

    seconds: float = math.inf
    """The longest that a new job may ask for. At zero, none is submitted."""
    cutoff: Cutoff | None = None
    refusal: StopReason | None = None
    most_queued: float = math.inf
    """More could spend the rest before we had heard of their start, and stopped them."""


class Spender:
    """Shortens the walltime of new jobs, and ends all jobs at the cutoff."""

    def __init__(
        self,
        policy: Policy,
        table: JobTable,
        schedule: DrainSchedule,
        scaler: Scaler,
        usage: UsageTracker,
        early: EarlyJobs,
    ) -> None:
        self._policy, self._table, self._early = policy, table, early
        self._schedule, self._scaler, self._usage = schedule, scaler, usage
        self.take(Allowance())
        self.last_cutoff: Cutoff | None = None
        """Set once the cluster itself is to end."""

    def take(self, allowance: Allowance) -> None:
        self._allowance, self._leaving_then = allowance, self._table.count(*_LEAVING)

    @property
    def room(self) -> float:
        """How many jobs may be submitted."""
        seconds = 0 if self.last_cutoff else self._allowance.seconds
        # If a job has begun to leave since the allowance, that does not cover its replacement.
        is_current = self._table.count(*_LEAVING) <= self._leaving_then
        if not (math.isinf(seconds) or (seconds > 0 and is_current)):
            return 0
        return self._allowance.most_queued - self._table.count(Phase.QUEUED)

    @property
    def watches_queue(self) -> bool:
        return self._allowance.most_queued < _LITTLE_ROOM * self._table.count(Phase.QUEUED)

    def spending(self, now: float) -> Spending:
        table, usage, policy = self._table, self._usage, self._policy
        early = self._early.started
        cores, running = usage.expected_cores, [*table.running(), *early]
        is_as_asked = 0 < (usage.largest_grant or 0) <= policy.cores_per_job
        at_risk = 0 if is_as_asked else _LARGEST_NODE * policy.nodes_per_job
        staying = table.in_phase(Phase.QUEUED, Phase.STARTING, Phase.WORKING)
        return Spending(
            core_seconds=usage.total(running, now).core_seconds,
            promised=sum(
                usage.cores_of(job) * max(0, (job.deadline(policy.walltime) or now) - now)
                for job in table.in_phase(*_LEAVING)
            ),
            allotted=sum((job.cores or cores) * self._seconds_left(job, now) for job in staying),
            cores_allotted=sum(job.cores or cores for job in staying),
            cores_running=sum(
                usage.cores_of(j) for j in running if usage.held_until(j, now) >= now
            ),
            cores_wanted=cores * max(0, self._scaler.wanted - self._scaler.second_tries),
            cores_asked=cores * max(1, self._scaler.wanted),
            cores_per_job=cores,
            cores_at_risk=max(cores, at_risk, usage.largest_grant or 0),
            jobs_queued=table.count(Phase.QUEUED) + self._early.maybe_queued,
            poll_interval=policy.poll_interval,
            parking_seconds=self._schedule.parking_seconds or 0,
            has_jobs=bool(table.live or early),
            has_workers=bool(table.count(*HAS_WORKERS, Phase.DRAINING))
            or any(job.workers for job in early),
        )

    def _seconds_left(self, job: Job, now: float) -> float:
        if deadline := job.deadline(self._policy.walltime):
            return max(0, deadline - now)
        return job.submission.walltime or self._policy.walltime or math.inf

    def walltime(self) -> int | None:
        """For the next submission, if that must be less than the user's."""
        seconds = self._allowance.seconds
        if not self._policy.can_shorten or seconds >= (self._policy.walltime or _SAFE_WALLTIME):
            return None
        return int(seconds if seconds < _MINUTE else seconds - seconds % _MINUTE)

    def enforce(self, now: float) -> None:
        table, schedule, cutoff = self._table, self._schedule, self._allowance.cutoff
        why, cause = (_SPENT, Cause.BUDGET) if cutoff else ("the cluster ends", Cause.SURPLUS)
        if self.last_cutoff:
            cutoff = Cutoff(*map(min, self.last_cutoff, cutoff or self.last_cutoff))
        if cutoff != schedule.cutoff:
            schedule.cutoff = cutoff
            for job in table.in_phase(Phase.DRAINING):
                schedule.order_drain(job)
        self._early.drain_those_due(cause if cutoff else None, now)
        most_queued = 0 if cutoff else self._allowance.most_queued
        if table.count(Phase.QUEUED) > most_queued:
            reason = why if cutoff else "max_core_hours leaves no room for it yet"
            for job in table.in_phase(Phase.QUEUED)[int(most_queued) :]:
                table.give_up(job, JobState.CANCELLED, reason, now)
        if not cutoff:
            return
        for job in table.in_phase(*HAS_WORKERS):
            job.reason = why
            schedule.drain(job, now, cause)
        for job in table.in_phase(Phase.STARTING, *(RETIRING if now >= cutoff.cancel_by else ())):
            table.give_up(job, JobState.CANCELLED, why, now)
