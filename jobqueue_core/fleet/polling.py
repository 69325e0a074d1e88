"""When to ask the scheduler for states."""

from __future__ import annotations

import math

from jobqueue_core.fleet.actions import Poll
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.roster import Roster

_FIRST_POLL = 2
_SLOWDOWN = 1.5
_SLOWEST = 6


class Polling:
    def __init__(self, policy: Policy, roster: Roster) -> None:
        self._policy, self._roster = policy, roster
        self._last = -math.inf
        self._not_before = -math.inf
        self._stretch = 1.0

    def hurry(self) -> None:
        """Go back to the shortest interval, which is never undercut."""
        self._stretch = 1

    def first_jobs(self, now: float) -> None:
        """The scheduler needs a moment to form an opinion of them."""
        self._not_before = now + min(_FIRST_POLL, self._policy.poll_interval)

    def poll(self, now: float) -> Poll | None:
        due = max(self._not_before, self._last + self._stretch * self._policy.poll_interval)
        if not self._policy.can_poll or not self._roster.jobs or now < due:
            return None
        ids = (job.submission.array_id or job.id for job in self._roster.jobs.values())
        return Poll(tuple(dict.fromkeys(ids)))

    def polled(self, now: float, *, changed: bool) -> None:
        self._last = now
        self._stretch = 1 if changed else min(self._stretch * _SLOWDOWN, _SLOWEST)
