"""When a job must be replaced, drained and gone, to beat its walltime."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from jobqueue_core.fleet.policy import Policy

# Its multiples spread evenly between 0 and 1, however many are taken.
_GOLDEN = 0.6180339887


@dataclass(frozen=True)
class Times:
    """Seconds from a job's start."""

    replace: float
    drain: float
    finish: float
    """Running tasks are given up."""
    leave: float
    """Results are given up."""


class Timetable:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._waits: deque[float] = deque(maxlen=5)
        self._arrivals = 0
        self.longest_task = 0.0
        self.capped = False
        """Whether a replacement may have to wait until the old job has gone."""

    def arrived(self, waited: float) -> float:
        """Note a wait from submission to first worker. Returns the job's place in the stagger."""
        self._waits.append(waited)
        self._arrivals += 1
        return (self._arrivals - 1) * _GOLDEN % 1

    @property
    def task_grace(self) -> float:
        """How long running tasks may take when a job is merely surplus."""
        margin = self._policy.drain_margin
        return max(60, 1.25 * self.longest_task) if margin is None else margin

    def times(self, stagger: float) -> Times | None:
        walltime = self._policy.walltime
        if walltime is None or not self._policy.drain:
            return None
        wait = 1.25 * max(self._waits, default=0)
        to_exit = min(_clamp(0.03 * walltime, 3, 60), walltime / 10)
        to_hand_over = min(_clamp(0.03 * walltime, 3, 240), walltime / 10)
        margin, spread = self._policy.drain_margin, self._policy.drain_stagger
        if margin is None:
            needed = 1.25 * self.longest_task + to_hand_over + to_exit
            margin = min(max(_clamp(0.1 * walltime, 15, 600), needed), 0.6 * walltime)
        if spread is None:
            spread = min(_clamp(0.1 * walltime, 12, 1800), (walltime - margin) / 3)
            if self.capped:  # The last to go must outlive the wait for the first one's successor.
                spread = max(spread, min(2 * wait, 2 * (walltime - margin) / 3))
        drain = walltime - margin - stagger * spread
        finish = max(drain, walltime - to_exit - to_hand_over)
        return Times(drain - min(wait, 0.75 * drain), drain, finish, max(drain, walltime - to_exit))


def _clamp(value: float, least: float, most: float) -> float:
    return max(least, min(value, most))
