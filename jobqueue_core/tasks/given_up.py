"""Tasks that failed only because their pools had stopped, and that run once those go on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState

from jobqueue_core.tasks.walking import walk

_KEEPER = "jobqueue-given-up"


class GivenUp:
    """Dask releases the inputs of tasks that fail, so a client of ours wants them meanwhile."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._errors: dict[Key, Exception] = {}

    def __bool__(self) -> bool:
        return bool(self._errors)

    def is_why_it_failed(self, ts: TaskState) -> bool:
        """Also if that was for a task which it depends on."""
        return bool(ts.exception_blame and ts.exception_blame.key in self._errors)

    def keep_inputs(self, tasks: Iterable[TaskState]) -> None:
        """Before these fail: every result that they, or the tasks that wait for them, would use."""

        def neighbours(ts: TaskState) -> list[TaskState]:
            return [] if ts.state == "memory" else [*ts.dependencies, *(ts.waiters or ())]

        if results := [ts.key for ts in walk(tasks, neighbours) if ts.state == "memory"]:
            self._scheduler.client_desires_keys(results, _KEEPER)

    def add(self, ts: TaskState, error: Exception) -> None:
        self._errors[ts.key] = error

    def discard(self, key: Key) -> None:
        self._errors.pop(key, None)

    def retry(self, kind: type[Exception]) -> None:
        """Make those with such an error, and their dependents, pending again."""
        keys = [key for key, error in self._errors.items() if isinstance(error, kind)]
        for key in keys:
            del self._errors[key]
        if keys:
            self._scheduler.stimulus_retry(keys)

    def review(self) -> None:
        """Not while tasks are being failed."""
        if not self._errors and (keeper := self._scheduler.clients.get(_KEEPER)):
            self._scheduler.client_releases_keys([ts.key for ts in keeper.wants_what], _KEEPER)
            del self._scheduler.clients[_KEEPER]
