"""When to ask the batch scheduler for the states of jobs."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping

from jobqueue_core.fleet.actions import Poll, status_of
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.states import HAS_WORKERS
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.model import Status

# The batch scheduler needs a moment before it can say why a new job waits, or see that one is gone.
_SECONDS_BEFORE_FIRST_POLL, _SECONDS_AFTER_EXIT = 2, 1
# Each poll that shows nothing new stretches the interval, up to a multiple of poll_interval.
_SLOWDOWN = 1.5
_LONGEST_STRETCH = 6
# Where polls tell deadlines, one may have to catch a grace time of half a minute.
_LONGEST_STRETCH_WITH_DEADLINES = 1.5


class Poller:
    """Polls for all jobs at once: never sooner than ``poll_interval``, and later if all is calm."""

    def __init__(self, policy: Policy, table: JobTable) -> None:
        self._policy, self._table = policy, table
        self._answered_at = -math.inf
        self._not_before = -math.inf
        self._stretch = 1.0
        self.asked_at = -math.inf
        """When the latest poll was sent. Its answer may be that old."""

    def hurry(self) -> None:
        """Go back to the shortest interval."""
        self._stretch = 1

    def first_jobs_submitted(self, now: float) -> None:
        self._not_before = now + min(_SECONDS_BEFORE_FIRST_POLL, self._policy.poll_interval)

    def poll(self, now: float) -> Poll | None:
        table = self._table
        if not self._policy.can_poll or not (table.live or table.lingering) or now < self._due():
            return None
        self.asked_at = now
        jobs = [*table.live.values(), *table.lingering, *table.cancelled_unseen]
        return Poll(tuple(dict.fromkeys(job.poll_id for job in jobs)))

    def polled(self, statuses: Mapping[str, Status], now: float, *, changed: bool) -> None:
        """After a poll that failed, ``statuses`` is empty: nothing waits on for a better one."""
        self._answered_at = now
        self._table.lingering = deque(
            job for job in self._table.lingering if is_listed(job, statuses)
        )
        has_deadlines = any(job.reported_deadline for job in self._table.in_phase(*HAS_WORKERS))
        longest = _LONGEST_STRETCH_WITH_DEADLINES if has_deadlines else _LONGEST_STRETCH
        self._stretch = 1 if changed else min(self._stretch * _SLOWDOWN, longest)

    def _due(self) -> float:
        interval, lingering = self._policy.poll_interval, self._table.lingering
        if lingering:  # Its place may be wanted.
            return max(self._answered_at + interval, lingering[0].since + _SECONDS_AFTER_EXIT)
        return max(self._not_before, self._answered_at + self._stretch * interval)


def is_listed(job: Job, statuses: Mapping[str, Status]) -> bool:
    """Whether it still has a place in the queue."""
    status = status_of(statuses, job.id, job.submission.array_id)
    return status is not None and not status.state.ended
