"""Notices work that gets no further from one generation of jobs to the next."""

from __future__ import annotations

import math
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from jobqueue_core.errors import JobFailedError
from jobqueue_core.fleet import StopReason

_GENERATIONS = 3


class Progress(SchedulerPlugin):
    """Counts the tasks that are done, each time that a walltime has cost some work.

    A generation has made progress if more are done after it than after any before, or if a client
    has let go of tasks, which it does once it has what it wanted from them.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._reset()
        scheduler.add_plugin(self, name="jobqueue-progress")

    def _reset(self) -> None:
        self._generation_at: float = -math.inf
        self._done: int = 0
        self._most_done: int = 0
        self._stalled: int = 0
        """Generations in a row, before this one, that made no progress."""
        self._delivered = True
        """Whether a client let go of tasks between the last generation's end and this one's."""
        self._let_go = False

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "forgotten":
            self._let_go = True

    def set_back(self, started_at: float, now: float, advice: str) -> StopReason | None:
        """A job that started then has gone at its walltime, with results or unfinished tasks."""
        groups = self._scheduler.task_groups.values()
        done = sum(g.states["memory"] + g.states["released"] + g.states["erred"] for g in groups)
        if started_at > self._generation_at:
            self._stalled = self._stalled + 1 if self._is_stalled() else 0
            self._most_done = self._done if self._let_go else max(self._most_done, self._done)
            self._generation_at, self._done = now, done
            self._delivered, self._let_go = self._let_go, False
        self._done = min(self._done, done)  # The rest of a generation may lose theirs too.
        if self._stalled + 1 < _GENERATIONS or not self._is_stalled():
            return None
        self._reset()
        message = (
            f"{_GENERATIONS} generations of jobs have reached their walltime, and the work has got "
            f"no further. {advice}"
        )
        return StopReason(JobFailedError, message, cancels_queued=True)

    def _is_stalled(self) -> bool:
        return self._done <= self._most_done and not self._delivered
