"""What the site does to a running job: moving its deadline, warning it, or freezing it."""

from __future__ import annotations

import logging
import math

from jobqueue_core.fleet.actions import Cause
from jobqueue_core.fleet.deadlines import DrainSchedule
from jobqueue_core.fleet.endings import JobEnder, name_of
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.scaling import Scaler
from jobqueue_core.fleet.states import HAS_WORKERS, Phase
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.fleet.verdicts import Verdict
from jobqueue_core.model import Interruption, JobState, Status

# Seconds for which a job may be out of reach, or at first suspended, before it is given up.
FROZEN_FOR = 60
# Sites that share nodes in turns suspend every job again and again, and no long task would ever
# end. So after each suspension a pool waits twice as long as that took, up to these seconds.
_LONGEST_SUSPENSION = 3600
# A deadline that differs by fewer seconds than this from the last is the same one, rounded.
_SAME_DEADLINE = 5


class InterruptionTracker:
    """Gets a job's work to safety while there is time, and gives up a job that has frozen."""

    def __init__(
        self,
        policy: Policy,
        table: JobTable,
        outbox: Outbox,
        schedule: DrainSchedule,
        scaler: Scaler,
        ender: JobEnder,
    ) -> None:
        self._policy, self._table, self._outbox = policy, table, outbox
        self._schedule, self._scaler, self._ender = schedule, scaler, ender
        self._patience: float = FROZEN_FOR
        """For a suspension."""

    def take_in(self, job: Job, status: Status, now: float) -> None:
        """Note what a poll says of a job that has started or ended."""
        if status.interruption is not Interruption.SUSPENDED:
            if job.suspended_since is not None:
                self._learn_of_suspension(now - job.suspended_since)
                job.suspended_since, job.resumed_at = None, now
            job.interruption = job.interruption or status.interruption
        elif job.suspended_since is None:
            job.suspended_since = now
        if status.state is not JobState.RUNNING:
            return
        if status.deadline and job.clock_offset is not None and job.suspended_since is None:
            self._move_deadline(job, status.deadline.timestamp() + job.clock_offset, now)
        if status.interruption is Interruption.PREEMPTED and not job.warned:
            self._leave(job, "is being pre-empted", now)

    def signalled(self, job: Job, signal: str, now: float) -> None:
        if not job.warned:
            self._leave(job, f"was warned by SIG{signal}", now)

    def review(self, now: float) -> bool:
        """Give up the jobs that have been frozen for too long, and say whether any other is."""
        any_frozen, patience = False, self._patience
        for job in self._table.in_phase(Phase.STARTING, *HAS_WORKERS, Phase.DRAINING):
            if job.suspended_since is not None:
                is_over = now - min(job.suspended_since, _silent_since(job)) >= patience
                words = f"has been suspended for {patience:.0f} s"
                if is_over:
                    self._learn_of_suspension(patience)
            elif job.unresponsive_since is not None:
                is_over = now - _silent_since(job) >= FROZEN_FOR
                words = f"has not answered for {FROZEN_FOR} s, as if its node had failed"
                if is_over:
                    job.interruption = Interruption.NODE_FAILED
            else:
                continue
            any_frozen |= not is_over
            if is_over:
                words += ", so it is cancelled and its tasks run elsewhere"
                verdict = Verdict(JobState.FAILED, words, cause=Cause.INTERRUPTION)
                self._ender.conclude(job, verdict, now, gone=False)
        return any_frozen

    def _learn_of_suspension(self, seconds: float) -> None:
        self._patience = min(max(self._patience, 2 * seconds), _LONGEST_SUSPENSION)

    def _move_deadline(self, job: Job, deadline: float, now: float) -> None:
        planned = job.deadline(self._policy.walltime)
        job.reported_deadline = deadline
        if planned is None or deadline < planned - _SAME_DEADLINE:
            job.notice_at = now
        if job.phase is Phase.DRAINING and deadline != planned:
            self._schedule.order_drain(job)

    def _leave(self, job: Job, words: str, now: float) -> None:
        job.warned, job.notice_at = True, now
        if job.phase is Phase.DRAINING:
            self._schedule.order_drain(job)
        elif job.phase in HAS_WORKERS:
            if job.phase is Phase.WORKING:
                self._scaler.expire(job, words, JobState.TIMEOUT, now)
            job.reason = words
            message = f"{name_of(job)} {words}, and hands over its work."
            if job.interruption:
                self._outbox.warn_seldom("grace time", message, now)
            else:  # The user has asked for that signal.
                self._outbox.report(logging.INFO, message)
            self._schedule.drain(job, now)
        elif job.phase in (Phase.QUEUED, Phase.STARTING):
            # A signal that comes at every start must not keep jobs coming for ever.
            cause = Cause.INTERRUPTION if job.interruption else Cause.FAULT
            self._ender.conclude(job, Verdict(JobState.FAILED, words, cause=cause), now, gone=False)


def _silent_since(job: Job) -> float:
    """The silence of an earlier suspension does not count."""
    if job.unresponsive_since is None:
        return math.inf
    return max(job.unresponsive_since, job.resumed_at)
