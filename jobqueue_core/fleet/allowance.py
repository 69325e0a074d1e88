"""What one fleet spends, and how it keeps to the allowance that the cluster's budget gives it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from jobqueue_core.fleet.actions import Cause
from jobqueue_core.fleet.deadlines import DrainSchedule
from jobqueue_core.fleet.failures import StopReason
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.scaling import Scaler
from jobqueue_core.fleet.states import HAS_WORKERS, RETIRING, Phase
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.model import JobState

# Schedulers round a walltime up to this many seconds.
_MINUTE = 60
# Jobs that ask for no walltime are given one only below this: the queue might refuse a longer one.
_SAFE_WALLTIME = 3600
_LEAVING = (Phase.EXPIRING, *RETIRING)
_SPENT = "max_core_hours is spent"


@dataclass(frozen=True, kw_only=True)
class Spending:
    """What one fleet has cost, and is about to."""

    core_seconds: float
    promised: float
    """The core-seconds that jobs on their way out may yet take, beside their replacements."""
    cores_running: int
    cores_wanted: int
    cores_asked: int
    """The same with second tries, and at least one job's."""
    parking_seconds: float
    has_jobs: bool
    has_workers: bool


class Cutoff(NamedTuple):
    """The latest terms for any drain, since the budget ends."""

    finish_by: float
    leave_by: float


@dataclass(frozen=True)
class Allowance:
    """What one fleet may do."""

    seconds: float = math.inf
    """The longest that a new job may ask for. At zero, none is submitted."""
    cutoff: Cutoff | None = None
    refusal: StopReason | None = None


class Spender:
    """Shortens the walltime of new jobs, and ends all jobs at the cutoff."""

    def __init__(
        self, policy: Policy, table: JobTable, schedule: DrainSchedule, scaler: Scaler
    ) -> None:
        self._policy, self._table = policy, table
        self._schedule, self._scaler = schedule, scaler
        self.take(Allowance())

    def take(self, allowance: Allowance) -> None:
        self._allowance, self._leaving_then = allowance, self._table.count(*_LEAVING)

    @property
    def may_submit(self) -> bool:
        """If a job has begun to leave since the allowance, that does not cover its replacement."""
        seconds = self._allowance.seconds
        is_current = self._table.count(*_LEAVING) <= self._leaving_then
        return math.isinf(seconds) or (seconds > 0 and is_current)

    def spending(self, now: float) -> Spending:
        table, cores = self._table, self._policy.cores_per_job
        leaving = table.in_phase(*_LEAVING)
        deadlines = filter(None, (job.deadline(self._policy.walltime) for job in leaving))
        return Spending(
            core_seconds=cores * table.seconds_run(now),
            promised=cores * sum(max(0, deadline - now) for deadline in deadlines),
            cores_running=cores * len(table.running()),
            cores_wanted=cores * max(0, self._scaler.wanted - self._scaler.second_tries),
            cores_asked=cores * max(1, self._scaler.wanted),
            parking_seconds=self._schedule.parking_seconds or 0,
            has_jobs=bool(table.live),
            has_workers=bool(table.count(*HAS_WORKERS, Phase.DRAINING)),
        )

    def walltime(self) -> int | None:
        """For the next submission, if that must be less than the user's."""
        seconds = self._allowance.seconds
        if not self._policy.can_shorten or seconds >= (self._policy.walltime or _SAFE_WALLTIME):
            return None
        return int(seconds if seconds < _MINUTE else seconds - seconds % _MINUTE)

    def enforce(self, now: float) -> None:
        table, schedule, cutoff = self._table, self._schedule, self._allowance.cutoff
        if cutoff != schedule.cutoff:
            schedule.cutoff = cutoff
            for job in table.in_phase(Phase.DRAINING):
                schedule.order_drain(job)
        if cutoff:
            for job in table.in_phase(Phase.QUEUED, Phase.STARTING):
                table.give_up(job, JobState.CANCELLED, _SPENT, now)
            for job in table.in_phase(*HAS_WORKERS):
                job.reason = _SPENT
                schedule.drain(job, now, Cause.BUDGET)
