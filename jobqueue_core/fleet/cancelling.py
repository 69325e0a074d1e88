"""Cancelling jobs, with as few ids as cover them and nothing more."""

from __future__ import annotations

import logging
from collections import defaultdict

from jobqueue_core.fleet.actions import Cancel, Rejected
from jobqueue_core.fleet.counters import Backoff
from jobqueue_core.fleet.job import Job, Submission
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.states import Event, Phase
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.model import Failure

# With no way to ask for a job's state, one that has long ended looks like a cancel that fails.
UNCHECKED_CANCEL_ATTEMPTS = 5
# Ending more in one step would stall the event loop.
_SUBMISSIONS_AT_ONCE = 1000


class Canceller:
    """Cancels each job that was given up, until the batch scheduler agrees."""

    def __init__(self, policy: Policy, table: JobTable, outbox: Outbox) -> None:
        self._policy, self._table, self._outbox = policy, table, outbox
        self._sent: list[Job] = []
        self.backoff = Backoff()

    def cancel(self, now: float) -> Cancel | None:
        if not self._table.count(Phase.CANCELLING) or not self.backoff.ready(now):
            return None
        groups: dict[Submission, list[Job]] = defaultdict(list)
        for job in self._table.in_phase(Phase.CANCELLING):
            if len(groups) < _SUBMISSIONS_AT_ONCE or job.submission in groups:
                groups[job.submission].append(job)
        self._sent = [job for jobs in groups.values() for job in jobs]
        job_ids: list[str] = []
        ranges: list[tuple[str, int, int]] = []
        for submission, jobs in groups.items():
            if submission.array_id is None:
                job_ids += [job.id for job in jobs]
            elif len(jobs) == submission.live:
                job_ids.append(submission.array_id)
            else:
                runs = _consecutive_runs(sorted(job.index for job in jobs))
                ranges += [(submission.array_id, first, last) for first, last in runs]
        return Cancel(tuple(job_ids), tuple(ranges))

    def cancelled(self, problem: Rejected | None, now: float) -> None:
        jobs = [job for job in self._sent if job.phase is Phase.CANCELLING]
        self._sent = []
        if problem is None:
            self.backoff.reset()
        else:
            self.backoff.fail(now)
            self._outbox.warn_once("outage", f"Cannot cancel jobs; retrying. {problem.message}")
            if problem.failure is Failure.OUTAGE or self._policy.can_poll:
                return
            jobs = self._out_of_attempts(jobs, problem)
        for job in jobs:
            self._table.apply(job, Event.GONE, now)

    def _out_of_attempts(self, jobs: list[Job], problem: Rejected) -> list[Job]:
        for job in jobs:
            job.cancel_attempts += 1
        jobs = [job for job in jobs if job.cancel_attempts >= UNCHECKED_CANCEL_ATTEMPTS]
        if jobs:
            ids = " ".join(job.id for job in jobs)
            message = f"Gave up cancelling {ids}; check that they have ended. {problem.message}"
            self._outbox.report(logging.WARNING, message)
        return jobs


def _consecutive_runs(indices: list[int]) -> list[tuple[int, int]]:
    """``[1, 2, 3, 7]`` gives ``[(1, 3), (7, 7)]``."""
    runs: list[tuple[int, int]] = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1] = (runs[-1][0], index)
        else:
            runs.append((index, index))
    return runs
