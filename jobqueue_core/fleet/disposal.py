"""Cancelling jobs, with as few ids as cover them and nothing more."""

from __future__ import annotations

import itertools
import logging
from collections import defaultdict

from jobqueue_core.fleet.actions import Cancel, Rejected
from jobqueue_core.fleet.policy import Backoff, Policy
from jobqueue_core.fleet.roster import Job, Phase, Roster, Submission
from jobqueue_core.model import Failure

BLIND_CANCEL_ATTEMPTS = 5
_SUBMISSIONS_AT_ONCE = 1000  # Ending more in one step would stall the event loop.


class Disposal:
    def __init__(self, policy: Policy, roster: Roster) -> None:
        self._policy, self._roster = policy, roster
        self._sent: list[Job] = []
        self.backoff = Backoff()

    def cancel(self, now: float) -> Cancel | None:
        if not self._roster.count(Phase.CANCELLING) or not self.backoff.ready(now):
            return None
        groups: dict[Submission, list[Job]] = defaultdict(list)
        for job in self._roster.having(Phase.CANCELLING):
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
                runs = _runs(sorted(job.index for job in jobs))
                ranges += [(submission.array_id, first, last) for first, last in runs]
        return Cancel(tuple(job_ids), tuple(ranges))

    def cancelled(self, problem: Rejected | None, now: float) -> None:
        jobs = [job for job in self._sent if job.phase is Phase.CANCELLING]
        self._sent = []
        if problem is None:
            self.backoff.reset()
        else:
            self.backoff.fail(now)
            self._roster.warn_once("outage", f"Cannot cancel jobs; retrying. {problem.message}")
            if problem.failure is Failure.OUTAGE or self._policy.can_poll:
                return
            # With no status to ask, a job that has long ended looks just like this.
            for job in jobs:
                job.cancel_attempts += 1
            jobs = [job for job in jobs if job.cancel_attempts >= BLIND_CANCEL_ATTEMPTS]
            if jobs:
                ids = " ".join(job.id for job in jobs)
                message = f"Gave up cancelling {ids}; check that they have ended. {problem.message}"
                self._roster.report(logging.WARNING, message)
        for job in jobs:
            self._roster.move(job, Phase.ENDED, now)


def _runs(indices: list[int]) -> list[tuple[int, int]]:
    groups = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    runs = ([index for _, index in group] for _, group in groups)
    return [(run[0], run[-1]) for run in runs]
