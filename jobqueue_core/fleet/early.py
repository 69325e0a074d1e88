"""Jobs that run before their submit command has answered, which in an outage can take minutes."""

from __future__ import annotations

import functools

from jobqueue_core.fleet.actions import Cause
from jobqueue_core.fleet.clocks import on_our_clock
from jobqueue_core.fleet.deadlines import DrainSchedule
from jobqueue_core.fleet.job import Job, Submission
from jobqueue_core.fleet.states import HAS_WORKERS
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.fleet.usage import UsageTracker


class EarlyJobs:
    """Counts what they spend. With no id they cannot be cancelled, but they can be drained.

    The table gets them with their ids, and then hears all their news from the submission's backlog.
    """

    def __init__(self, table: JobTable, schedule: DrainSchedule, usage: UsageTracker) -> None:
        self._table, self._schedule, self._usage = table, schedule, usage
        self._jobs: dict[str, Job] = {}
        self._submission: Submission | None = None

    def expect(self, submission: Submission) -> None:
        self._submission = submission

    @property
    def started(self) -> list[Job]:
        return [job for job in self._jobs.values() if job.started_at is not None]

    @property
    def maybe_queued(self) -> int:
        return self._submission.size - len(self.started) if self._submission else 0

    def job(self, key: str) -> Job | None:
        """What stands for the job with this key, if it is one of the pending submission."""
        tag, _, index = key.rpartition("-")
        if not (self._submission and tag == self._submission.tag and index.isdecimal()):
            return None
        return self._jobs.setdefault(
            key, Job("", self._submission, int(index), self._submission.at)
        )

    def runs_since(self, key: str, at: float, now: float) -> None:
        """``at`` may be by its node's clock."""
        if job := self.job(key):
            at = on_our_clock(at, job.submission.at, now)
            job.started_at = at if job.started_at is None else min(at, job.started_at)

    def workers_changed(self, key: str, workers: tuple[str, ...], now: float) -> None:
        if (job := self.job(key)) and (workers or job.workers):
            self.runs_since(key, now, now)
            job.workers, job.stopped_at = workers, None if workers else now

    def exited(self, key: str, now: float) -> None:
        if job := self.job(key):
            job.stopped_at = now

    def drain_those_due(self, cause: Cause | None, now: float) -> None:
        """With a ``cause`` all are due, and otherwise those near their walltime."""
        for job in self._jobs.values():
            if job.workers and job.draining_at is None:
                times = self._schedule.times(job)
                if cause or (times and now >= times.drain):
                    job.draining_at, job.drain_cause = now, cause or Cause.WALLTIME
                    self._schedule.order_drain(job)
                    job.submission.backlog.append(functools.partial(self._catch_up, job, now))

    def _catch_up(self, early: Job, now: float) -> None:
        """Or the job would seem to have quit unasked."""
        if (job := self._table.live.get(early.key)) and job.phase in HAS_WORKERS:
            self._schedule.drain(job, now, early.drain_cause)

    def accepted(self) -> None:
        self._jobs, self._submission = {}, None

    def given_up(self, now: float) -> None:
        """Their workers are dismissed, and what they have spent stays on the bill."""
        for job in self.started:
            self._usage.ended(job, now)
        self.accepted()
