"""What follows when a job ends: who is told, what is counted, and what is blamed."""

from __future__ import annotations

import logging
import math

from jobqueue_core.errors import JobFailedError
from jobqueue_core.fleet.actions import Cause, Evict
from jobqueue_core.fleet.failures import FailureTracker, StopReason
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.nodes import NodeTracker
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.scaling import Scaler
from jobqueue_core.fleet.states import COUNTED, RETIRING, WANTED, Event, Phase
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.fleet.verdicts import Verdict, ended_by_signal, judge, unexplained, unheard
from jobqueue_core.model import Interruption, JobState

# A job that fails within this many seconds of its first worker has crashed early.
_EARLY = 60
# That may be a task's doing, so it takes two to exclude a node.
_SUSPICION_OF_A_CRASH = 0.5
# Start times are whole seconds.
_CLOCK_RESOLUTION = 1
# Within these seconds after a stall, we hear of the jobs that gave up during it.
_AFTER_A_STALL = 90
# After more in a row, the cause is taken to be another.
_STALLS_EXCUSED = 5
_AVOIDED = " Later jobs avoid that node."


class JobEnder:
    """Ends jobs that we did not give up ourselves."""

    def __init__(
        self,
        policy: Policy,
        table: JobTable,
        outbox: Outbox,
        failures: FailureTracker,
        nodes: NodeTracker,
        scaler: Scaler,
    ) -> None:
        self._policy, self._table, self._outbox = policy, table, outbox
        self._failures, self._nodes, self._scaler = failures, nodes, scaler
        self._stalled_until = -math.inf
        self.excused_stalls: set[float] = set()
        """Those that failures were put down to, since a job last connected."""

    def stalled(self, seconds: float, now: float) -> None:
        """This process has come back from a long time without answering workers."""
        self._stalled_until = now
        for job in self._table.in_phase(Phase.STARTING):
            job.seconds_unheard += seconds

    def exited(self, job: Job, code: int, signal: str, now: float) -> None:
        job.exit_code, job.signal = code, signal
        # After a signal, the batch scheduler may have put the job back in the queue.
        gone = not signal
        if job.phase in RETIRING:
            self.retired(job, JobState.FAILED if code else JobState.COMPLETED, now, gone=gone)
        elif job.phase in WANTED:
            self._table.apply(job, Event.EXITED_UNASKED, now)
            if not (self._policy.can_poll and ended_by_signal(job)):
                self.judge(job, now, gone=gone)

    def retired(self, job: Job, outcome: JobState, now: float, *, gone: bool) -> None:
        """End a job that was on its way out. It may have been killed before its drain was over."""
        if job.phase is Phase.DRAINING and outcome is not JobState.COMPLETED:
            cause = (
                Cause.INTERRUPTION if job.warned or job.signal else self._verdict(job, now).cause
            )
            self._outbox.put(Evict(job.key, cause, job.started_at or 0))
        self._table.end(job, outcome, job.reason, now, gone=gone)

    def judge(self, job: Job, now: float, *, gone: bool, was_polled: bool = True) -> None:
        verdict = self._verdict(job, now)
        if verdict.outcome is JobState.CANCELLED and not was_polled:
            verdict = unexplained(job)
        elif verdict.cause is Cause.FAULT and self._went_unheard(job, now):
            verdict = unheard()
        self.conclude(job, verdict, now, gone=gone)

    def conclude(self, job: Job, verdict: Verdict, now: float, *, gone: bool) -> None:
        """End the job, tell the user, and count the failure."""
        outcome, died_at = verdict.outcome, _died_at(job, now)
        never_connected = job.connected_at is None
        if never_connected and outcome is not JobState.CANCELLED:
            outcome = JobState.FAILED
        if job.phase in COUNTED and not job.replacement_due:
            self._scaler.lost(outcome, now)
        if not never_connected:
            self._outbox.put(Evict(job.key, verdict.cause, job.started_at or 0))
        self._table.end(job, outcome, verdict.words, now, gone=gone)

        message = f"{name_of(job)} {verdict.words}."
        if outcome is JobState.CANCELLED:
            self._outbox.report(logging.WARNING, message)
            self._failures.cancelled_from_outside(job, message, died_at)
        elif verdict.cause is Cause.INTERRUPTION:
            if job.interruption is Interruption.NODE_FAILED and self._nodes.failed(job, now):
                message += _AVOIDED
            self._outbox.warn_seldom(verdict.words, message, now)
        elif job.connected_at is None:
            self._failed_to_start(job, verdict, now)
        elif outcome is JobState.FAILED:
            early = died_at - job.connected_at < _EARLY
            avoided = early and self._nodes.failed(job, now, _SUSPICION_OF_A_CRASH)
            self._outbox.report(logging.WARNING, message + (_AVOIDED if avoided else ""), job.key)
            if early:
                self._failures.crashed_early(job, message, died_at)
        else:
            level = logging.INFO if outcome is JobState.COMPLETED else logging.WARNING
            self._outbox.report(level, message)

    def _failed_to_start(self, job: Job, verdict: Verdict, now: float) -> None:
        when = "" if verdict.conclusive else " before any worker connected"
        message = f"{name_of(job)} {verdict.words}{when}."
        if self._nodes.failed(job, now):
            self._outbox.report(logging.INFO, f"Later jobs avoid {job.node}.")
        reason = StopReason(JobFailedError, message, job.key if verdict.has_log else None)
        self._failures.failed_to_start(job, reason, now, conclusive=verdict.conclusive)

    def _went_unheard(self, job: Job, now: float) -> bool:
        if job.connected_at is not None or now - self._stalled_until > _AFTER_A_STALL:
            return False
        if max(job.submission.at, job.waited_at) > self._stalled_until:  # It started later.
            return False
        self.excused_stalls.add(self._stalled_until)
        return len(self.excused_stalls) <= _STALLS_EXCUSED

    def _verdict(self, job: Job, now: float) -> Verdict:
        deadline = job.deadline(self._policy.walltime)
        past = deadline is not None and _died_at(job, now) >= deadline - _CLOCK_RESOLUTION
        return judge(job, past_deadline=past)


def name_of(job: Job) -> str:
    return f"Job {job.id} on {job.node}" if job.node else f"Job {job.id}"


def _died_at(job: Job, now: float) -> float:
    """The first sign of it, which can be several polls ago."""
    if job.phase is Phase.DYING:
        return job.since
    if not job.workers and job.short_since is not None:
        return job.short_since
    return now
