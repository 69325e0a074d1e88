"""Tells whoever waits why no job has started, and when one is expected."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from datetime import datetime

from jobqueue_core.cluster.pool import Pool
from jobqueue_core.fleet import WaitingJobs
from jobqueue_core.model import JobState
from jobqueue_core.views import text

# Seconds of waiting that need no explanation. By then the batch scheduler has given its reason.
_PATIENCE = 20
_BETWEEN_LOOKS = 2
# In a busy queue, reasons and estimates change at almost every poll.
_BETWEEN_WARNINGS = 45
_REASONS_SHOWN = 3
# An estimate has changed if it moved by these seconds, and by this fraction of the wait to come.
_SAME_ESTIMATE, _SAME_FRACTION = 60, 0.2
# Slurm gives the present as the start of a job that it has not placed.
_NO_ESTIMATE = 5
_NOTHING_ASKED = "no job has been asked for. Call scale() or adapt()"


class Explainer:
    """Says each reason once in a wait, and again only if its estimate has changed."""

    def __init__(self, pools: Sequence[Pool], warn: Callable[[str], None]) -> None:
        self._pools, self._warn = pools, warn
        self._since: float | None = None
        self._next_look = -math.inf
        self._said: dict[object, float | None] = {}
        """For each reason, the estimate that was given with it."""

    def review(self, now: float, *, waiting: bool, has_workers: bool) -> None:
        if not waiting:
            self._since, self._said = None, {}
        elif self._since is None:
            self._since = now
        elif now - self._since >= _PATIENCE and now >= self._next_look:
            self._next_look = now + _BETWEEN_LOOKS
            self._explain(now, has_workers=has_workers)

    def reasons(self, now: float) -> str:
        return self._in_words(self._groups(), now) or "no job is on its way"

    def _explain(self, now: float, *, has_workers: bool) -> None:
        if any(pool.fleet.summary().closing for pool in self._pools):
            return
        groups = self._groups()
        # The fleet itself warns of jobs that are held or stuck.
        groups = [
            (p, jobs) for p, jobs in groups if jobs.state in (JobState.PENDING, JobState.RUNNING)
        ]
        current = {(pool, jobs.state, jobs.reason): _estimate(jobs, now) for pool, jobs in groups}
        if any(self._is_news(reason, estimate, now) for reason, estimate in current.items()):
            self._said.update(current.items())
            self._next_look = now + _BETWEEN_WARNINGS
            self._warn(f"Waiting for workers: {self._in_words(groups, now)}.")
        elif not (has_workers or self._said or any(p.target or p.adaptive for p in self._pools)):
            self._said[_NOTHING_ASKED] = None
            self._warn(f"Waiting for workers, but {_NOTHING_ASKED}.")

    def _is_news(self, reason: object, estimate: float | None, now: float) -> bool:
        if reason not in self._said:
            return True
        before = self._said[reason]
        if estimate is None or before is None:
            return estimate is not None
        return abs(estimate - before) > max(_SAME_ESTIMATE, _SAME_FRACTION * (before - now))

    def _groups(self) -> list[tuple[str, WaitingJobs]]:
        groups = [(pool.name, jobs) for pool in self._pools for jobs in pool.fleet.waiting()]
        return sorted(groups, key=lambda group: -group[1].jobs)[:_REASONS_SHOWN]

    def _in_words(self, groups: Sequence[tuple[str, WaitingJobs]], now: float) -> str:
        parts = []
        for pool, jobs in groups:
            words = f"job {jobs.first_id}"
            if jobs.jobs > 1:
                words += f" and {jobs.jobs - 1} more"
            if len(self._pools) > 1:
                words += f" of pool {pool}"
            words += " are" if jobs.jobs > 1 else " is"
            words += " starting" if jobs.state is JobState.RUNNING else f" {jobs.state}"
            if jobs.reason:
                words += f" ({jobs.reason})"
            if (estimate := _estimate(jobs, now)) is not None:
                words += (
                    f", expected to start at {text.moment(datetime.fromtimestamp(estimate), now)}"
                )
            elif jobs.state is JobState.PENDING:
                words += ", with no estimated start"
            parts.append(words)
        return "; ".join(parts)


def _estimate(jobs: WaitingJobs, now: float) -> float | None:
    at = jobs.expected_start.timestamp() if jobs.expected_start else None
    return at if at is not None and at - now > _NO_ESTIMATE else None
