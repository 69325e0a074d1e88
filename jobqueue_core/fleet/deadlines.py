"""When a job must be replaced, drained and gone, to beat its deadline."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from jobqueue_core.fleet.actions import Cause, Drain
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.states import Event, Phase
from jobqueue_core.fleet.table import JobTable


@dataclass(frozen=True)
class _Share:
    """A fraction of the walltime, kept between two numbers of seconds."""

    fraction: float
    least: float
    most: float

    def of(self, walltime: float) -> float:
        return max(self.least, min(self.fraction * walltime, self.most))


# For the workers to exit and the epilogue to run.
_TO_EXIT = _Share(0.03, 3, 60)
# For results to be copied.
_TO_HAND_OVER = _Share(0.03, 3, 240)
# Neither of those may take more than this fraction of a very short walltime.
_LARGEST_STEP = 0.1
# Parking may take this fraction of it, if there is that much to park.
_LONGEST_PARKING = 0.3
# When a deadline is brought forward, each step gets at most this fraction of the time that is left.
_EXIT_AT_SHORT_NOTICE, _HAND_OVER_AT_SHORT_NOTICE = 0.15, 0.5
# The defaults of drain_margin and drain_stagger.
_MARGIN = _Share(0.1, 15, 600)
_STAGGER = _Share(0.1, 12, 1800)
# Long tasks widen the margin, but a job must still take tasks for a good part of its time.
_WIDEST_MARGIN = 0.6
# The fraction of the time before the margin that the stagger may take, and may take at a maximum.
_WIDEST_STAGGER, _WIDEST_STAGGER_AT_MAXIMUM = 1 / 3, 2 / 3
# A job counts for at least this fraction of its working time before its replacement is submitted.
_SOONEST_REPLACEMENT = 0.25
# The next task, or the next wait in the queue, may be this much longer than any seen so far.
_SAFETY_FACTOR = 1.25
_WAITS_REMEMBERED = 5
# A job that is merely surplus gives its tasks at least this long, and its results this much more.
_SURPLUS_TASK_SECONDS, _SURPLUS_HAND_OVER_SECONDS = 60, 600
# The multiples of the golden ratio spread evenly between 0 and 1, however many are taken.
_GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True)
class DrainTimes:
    """The moments of one job's hand-over, in order."""

    replace: float
    """Its replacement is submitted."""
    drain: float
    """It takes no more tasks."""
    finish: float
    """Running tasks are given up."""
    leave: float
    """Results are given up."""


class DrainSchedule:
    """Plans each job's hand-over, from its walltime and the tasks and queue waits seen so far."""

    def __init__(self, policy: Policy, table: JobTable, outbox: Outbox) -> None:
        self._policy, self._table, self._outbox = policy, table, outbox
        self._waits: deque[float] = deque(maxlen=_WAITS_REMEMBERED)
        self._arrivals = 0
        self.longest_task = 0.0
        self.parking_seconds: float | None = None
        """How long it would take to park all results. None if there is no room for them."""
        self.at_maximum = False
        """Whether a replacement may have to wait until the old job has gone."""
        self.cutoff: tuple[float, ...] | None = None
        """When the budget ends: the latest times at which any drain gives up tasks and results."""

    def arrived(self, job: Job, now: float) -> None:
        """Note the wait for a job's first worker, and give the job its place in the stagger."""
        self._waits.append(now - job.submission.at)
        job.stagger = self._arrivals * _GOLDEN_RATIO % 1
        self._arrivals += 1

    def times(self, job: Job) -> DrainTimes | None:
        """None if the job is not to be drained before a deadline."""
        start, deadline = job.started_at, job.deadline(self._policy.walltime)
        if start is None or deadline is None or not (self._policy.drain or job.warned):
            return None
        walltime = max(0, deadline - start)
        wait = _SAFETY_FACTOR * max(self._waits, default=0)
        to_exit = min(_TO_EXIT.of(walltime), _LARGEST_STEP * walltime)
        to_hand_over = max(
            min(_TO_HAND_OVER.of(walltime), _LARGEST_STEP * walltime),
            min(self.parking_seconds or 0, _LONGEST_PARKING * walltime),
        )
        margin = self._margin(walltime, to_hand_over + to_exit)
        drain = walltime - margin - job.stagger * self._stagger(walltime, margin, wait)
        if drain <= 0:  # The user's margins were meant for more time than the job was given.
            drain = (1 - _WIDEST_MARGIN) * walltime
        if job.notice_at is not None:
            left = max(0, deadline - job.notice_at)
            to_exit = min(to_exit, _EXIT_AT_SHORT_NOTICE * left)
            to_hand_over = min(to_hand_over, _HAND_OVER_AT_SHORT_NOTICE * left)
        return DrainTimes(
            replace=start + max(drain - wait, _SOONEST_REPLACEMENT * drain),
            drain=start + drain,
            finish=start + max(drain, walltime - to_exit - to_hand_over),
            leave=start + max(drain, walltime - to_exit),
        )

    def drain(self, job: Job, now: float, cause: Cause = Cause.SURPLUS) -> None:
        """Begin a job's drain."""
        out_of_time = job.phase is Phase.EXPIRING and self.times(job) is not None
        job.drain_cause = Cause.WALLTIME if out_of_time and cause is Cause.SURPLUS else cause
        job.reason = job.reason or "no longer needed"
        job.draining_at = now
        self._table.apply(job, Event.DRAIN_BEGAN, now)
        self.order_drain(job)

    def order_drain(self, job: Job) -> None:
        """Set the terms of a drain, at its start and whenever its deadline moves."""
        assert job.draining_at is not None
        finish_by = job.draining_at + self._surplus_task_seconds()
        leave_by = finish_by + _SURPLUS_HAND_OVER_SECONDS
        times = self.times(job)
        if times and job.drain_cause is Cause.WALLTIME:
            finish_by, leave_by = times.finish, times.leave
        elif times:
            finish_by, leave_by = min(finish_by, times.finish), min(leave_by, times.leave)
        if self.cutoff:
            finish_by, leave_by = min(finish_by, self.cutoff[0]), min(leave_by, self.cutoff[1])
        cause = Cause.INTERRUPTION if job.interruption else job.drain_cause
        if cause is Cause.WALLTIME and (self.cutoff or job.submission.walltime):
            cause = Cause.BUDGET
        urgent = job.warned or job.notice_at is not None
        self._outbox.put(Drain(job.key, finish_by, leave_by, cause, job.started_at or 0, urgent))

    def _margin(self, walltime: float, to_leave: float) -> float:
        if self._policy.drain_margin is not None:
            return self._policy.drain_margin
        needed = _SAFETY_FACTOR * self.longest_task + to_leave
        return min(max(_MARGIN.of(walltime), needed), _WIDEST_MARGIN * walltime)

    def _stagger(self, walltime: float, margin: float, wait: float) -> float:
        if self._policy.drain_stagger is not None:
            return self._policy.drain_stagger
        if self.parking_seconds is not None:  # No job has to stay for another's results.
            return 0
        working = walltime - margin
        stagger = min(_STAGGER.of(walltime), _WIDEST_STAGGER * working)
        if self.at_maximum:  # The last to go must outlive the wait for the first one's successor.
            stagger = max(stagger, min(2 * wait, _WIDEST_STAGGER_AT_MAXIMUM * working))
        return stagger

    def _surplus_task_seconds(self) -> float:
        if self._policy.drain_margin is not None:
            return self._policy.drain_margin
        return max(_SURPLUS_TASK_SECONDS, _SAFETY_FACTOR * self.longest_task)
