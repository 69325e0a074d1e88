"""Finds out why workers died, so that the error of a task that they ran can name the cause."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from weakref import WeakKeyDictionary

import distributed
from dask.utils import format_bytes
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.batch.explain import Evidence
from jobqueue_core.on_nodes import SAME_ENVIRONMENT, differences_in

Lost = Mapping[WorkerState, Sequence[TaskState]]
"""Dead workers of one job, and the tasks that each had."""

_NANNY_KILLS = "worker-restart-memory"
_MORE_FOR_A_WORKER = "Raise memory=, lower processes=, or split the work into smaller tasks."


class KilledWorker(distributed.KilledWorker):
    """Dask's error, with the cause in its message."""

    cause = ""

    def __str__(self) -> str:
        return f"Task {self.task!r} was given up, since its workers died. {self.cause}"


class Deaths:
    """Keeps, for each task, why its latest worker died."""

    def __init__(
        self,
        scheduler: distributed.Scheduler,
        evidence_of: Callable[[str], Awaitable[Evidence]],
        on_out_of_memory: Callable[[str], None],
    ) -> None:
        """Both functions take a job's key."""
        self._scheduler, self._evidence_of = scheduler, evidence_of
        self._on_out_of_memory = on_out_of_memory
        self._causes: WeakKeyDictionary[TaskState, str] = WeakKeyDictionary()
        self._examining: dict[asyncio.Task[None], set[TaskState]] = {}

    def examine(self, key: str, lost: Lost, *, excused: bool) -> None:
        """Begin to read the logs of the job with this key."""
        if lost:
            reading = asyncio.ensure_future(self._examine(key, lost, excused))
            self._examining[reading] = {ts for tasks in lost.values() for ts in tasks}
            reading.add_done_callback(self._examining.pop)

    def is_examining(self, ts: TaskState) -> bool:
        return any(ts in tasks for tasks in self._examining.values())

    def error_for(self, ts: TaskState, last_worker: WorkerState) -> Exception:
        details = ts.key, last_worker, self._scheduler.allowed_failures
        if cause := self._causes.pop(ts, ""):
            error = KilledWorker(*details)
            error.cause = cause
            return error
        return distributed.KilledWorker(*details)

    async def _examine(self, key: str, lost: Lost, excused: bool) -> None:
        evidence = await self._evidence_of(key)
        for ws, tasks in lost.items():
            self._causes.update(dict.fromkeys(tasks, self._cause(ws, evidence)))
        if evidence.out_of_memory or any(
            self._nanny_killed(ws) or ws.pid in evidence.killed for ws in lost
        ):
            self._on_out_of_memory(key)
        suspects = [ts for tasks in lost.values() for ts in tasks]
        if excused and evidence.out_of_memory:  # Some batch schedulers cancel such a job.
            for ts in suspects:
                ts.suspicious += 1
        too_big = evidence.out_of_memory and len(suspects) == 1
        other_dask = evidence.unloadable and any(differences_in(ws.versions) for ws in lost)
        if too_big or other_dask:  # Each try would cost a job, so there is only one more.
            for ts in suspects:
                ts.suspicious = max(ts.suspicious, self._scheduler.allowed_failures)

    def _nanny_killed(self, ws: WorkerState) -> bool:
        kills = self._scheduler.get_events(_NANNY_KILLS)
        return any((kill["worker"], kill["pid"]) == (ws.address, ws.pid) for _, kill in kills)

    def _cause(self, ws: WorkerState, evidence: Evidence) -> str:
        """Sentences with the cause and the remedy, or nothing if it is not known."""
        limit = format_bytes(ws.memory_limit or 0)
        if self._nanny_killed(ws):
            return f"The last exceeded its memory limit of {limit}. {_MORE_FOR_A_WORKER}"
        if evidence.out_of_memory:
            return (
                "The batch scheduler killed the last for exceeding its job's memory "
                f"({evidence.out_of_memory}). Raise memory=, or split the work into smaller tasks."
            )
        if ws.pid in evidence.killed:
            return (
                "The last was killed by SIGKILL, which is how a node ends a process that exceeds "
                f"its job's memory. Its share was {limit}. {_MORE_FOR_A_WORKER}"
            )
        if different := differences_in(ws.versions):
            return f"The last had {different}, which is a likely cause. {SAME_ENVIRONMENT}"
        return ""
