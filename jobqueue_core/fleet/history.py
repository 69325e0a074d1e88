"""When to ask the batch scheduler's accounting about jobs that its queue has forgotten."""

from __future__ import annotations

import math

from jobqueue_core.fleet.actions import AskHistory
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.states import UNEXPLAINED

# Accounting lags behind the queue, by 15 s on Grid Engine. These outlast that.
_ASKS_PER_JOB, _SECONDS_BETWEEN_ASKS = 3, 8
# Many sites keep none. After a failure, it is left alone for this many seconds.
_PAUSE_AFTER_FAILURE = 600


class HistoryAsker:
    """Asks about all such jobs at once, and about each a few times at most."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._wanted: dict[Job, None] = {}
        self._asked: list[Job] = []
        self._ready_at = self._failed_at = -math.inf

    def look_up(self, job: Job, now: float) -> bool:
        """Have it ask about this job. False if there is no point."""
        works = self._policy.can_ask_history and now - self._failed_at >= _PAUSE_AFTER_FAILURE
        if not works or job.history_asks >= _ASKS_PER_JOB:
            return False
        self._wanted[job] = None
        return True

    def request(self, now: float) -> AskHistory | None:
        if not self._wanted or now < self._ready_at:
            return None
        self._asked = [job for job in self._wanted if _is_missing(job)]
        self._wanted = {}
        return AskHistory(tuple(job.id for job in self._asked)) if self._asked else None

    def answered(self, now: float, *, failed: bool) -> list[Job]:
        """The jobs that it was asked about, and that still lack an explanation."""
        self._ready_at = now + max(_SECONDS_BETWEEN_ASKS, self._policy.poll_interval)
        if failed:
            self._failed_at = now
        jobs, self._asked = [job for job in self._asked if _is_missing(job)], []
        for job in jobs:
            job.history_asks += 1
        return jobs


def _is_missing(job: Job) -> bool:
    return job.phase in UNEXPLAINED and job.status is None and not job.workers
