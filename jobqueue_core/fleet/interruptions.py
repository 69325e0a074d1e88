"""What the site does to a running job: moving its deadline, warning it, or freezing it."""

from __future__ import annotations

import logging

from jobqueue_core.fleet.actions import Cause
from jobqueue_core.fleet.clocks import clock_offset
from jobqueue_core.fleet.deadlines import DrainSchedule
from jobqueue_core.fleet.endings import JobEnder, name_of
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.scaling import Scaler
from jobqueue_core.fleet.states import HAS_WORKERS, Phase
from jobqueue_core.fleet.table import Job, JobTable
from jobqueue_core.fleet.verdicts import Verdict
from jobqueue_core.model import Interruption, JobState, Status

# Seconds for which a job may be suspended, or out of reach, before it is given up with its results.
# Sites that share nodes in turns suspend jobs for half a minute.
FROZEN_FOR = 60
# A deadline that differs by fewer seconds than this from the last is the same one, rounded.
_SAME_DEADLINE = 5
# Seconds for which a job may still show as waiting, by a slow status command or in a prologue.
_STATUS_LAG = 300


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

    def take_in(self, job: Job, status: Status, now: float) -> None:
        """Note what a poll says of a job that has started or ended."""
        if status.interruption is not Interruption.SUSPENDED:
            job.suspended_since = None
            job.interruption = job.interruption or status.interruption
        elif job.suspended_since is None:
            job.suspended_since = now
        if status.state is not JobState.RUNNING:
            return
        if status.deadline and job.started_at is not None and job.suspended_since is None:
            if job.clock_offset is None:
                walltime = job.submission.walltime or self._policy.walltime
                earliest = max(job.submission.at, job.waited_at - _STATUS_LAG)
                job.clock_offset = clock_offset(status, walltime, earliest, job.started_at)
            self._move_deadline(job, status.deadline.timestamp() + job.clock_offset, now)
        if status.interruption is Interruption.PREEMPTED and not job.warned:
            self._leave(job, "is being pre-empted", now)

    def signalled(self, job: Job, signal: str, now: float) -> None:
        if not job.warned:
            self._leave(job, f"was warned by SIG{signal}", now)

    def review(self, now: float) -> bool:
        """Give up the jobs that have been frozen for too long, and say whether any other is."""
        any_frozen = False
        for job in self._table.in_phase(Phase.STARTING, *HAS_WORKERS, Phase.DRAINING):
            if job.suspended_since is None and job.unresponsive_since is None:
                continue
            since = min(
                at for at in (job.suspended_since, job.unresponsive_since) if at is not None
            )
            if now - since < FROZEN_FOR:
                any_frozen = True
                continue
            words = f"has been suspended for {FROZEN_FOR} s"
            if job.suspended_since is None:
                words = f"has not answered for {FROZEN_FOR} s, as if its node had failed"
                job.interruption = Interruption.NODE_FAILED
            words += ", so it is cancelled and its tasks run elsewhere"
            verdict = Verdict(JobState.FAILED, words, cause=Cause.INTERRUPTION)
            self._ender.conclude(job, verdict, now, gone=False)
        return any_frozen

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
