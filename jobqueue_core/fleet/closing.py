"""After the last cancel: checking that the jobs have really left the queue."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterable, Mapping

from jobqueue_core.fleet.actions import Cancel, Confirm, Rejected, status_of
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.polling import is_listed
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.fleet.usage import UsageTracker
from jobqueue_core.model import Status

# Seconds before each check. Somebody is waiting for close(), so poll_interval does not apply.
_PAUSES = (0, 0.25, 0.5, 1, 2, 4, 8)
# A job that ended this many seconds before the close may still be in the queue.
_RECENTLY = 10


class CloseConfirmer:
    """Jobs stay listed while they end, and a cancel can fail without a word. So it asks."""

    def __init__(
        self, policy: Policy, table: JobTable, outbox: Outbox, usage: UsageTracker, now: float
    ) -> None:
        self._outbox, self._usage = outbox, usage
        self._can_poll = policy.can_poll
        self._jobs: list[Job] = []
        self._pauses = deque(_PAUSES)
        self._answered_at = now
        self.watch([*table.live.values(), *table.lingering])
        self.watch(job for job in table.ended if now - job.since < _RECENTLY)

    def watch(self, jobs: Iterable[Job]) -> None:
        if self._can_poll:
            self._jobs = list(dict.fromkeys([*self._jobs, *jobs]))

    @property
    def done(self) -> bool:
        return not self._jobs

    def request(self, now: float) -> Confirm | Cancel | None:
        """The next step. Call it only once the table has no live job."""
        if self.done:
            return None
        if not self._pauses:
            ids, self._jobs = tuple(job.id for job in self._jobs), []
            message = f"The scheduler still lists {' '.join(ids)}; cancelling again."
            self._outbox.report(logging.WARNING, message)
            return Cancel(ids)
        if now < self._answered_at + self._pauses[0]:
            return None
        self._pauses.popleft()
        return Confirm(tuple(dict.fromkeys(job.poll_id for job in self._jobs)))

    def confirmed(self, answer: Mapping[str, Status] | Rejected, now: float) -> None:
        self._answered_at = now
        if isinstance(answer, Rejected):
            self._jobs = []  # Each was cancelled or seen to exit, which has to do.
        else:
            for job in self._jobs:
                self._usage.correct(job, status_of(answer, job.id, job.submission.array_id))
            self._jobs = [job for job in self._jobs if is_listed(job, answer)]
