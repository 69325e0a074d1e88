"""Replaces the workers that are paid for, but will never take the tasks that wait."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from weakref import WeakSet

from dask.typing import Key
from dask.utils import format_bytes
from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.errors import JobFailedError
from jobqueue_core.fleet import StopReason, key_in
from jobqueue_core.host.clock import now
from jobqueue_core.tasks.lines import Lines
from jobqueue_core.tasks.offers import Offers, Pool
from jobqueue_core.tasks.parents import Parents
from jobqueue_core.tasks.placement import Placement
from jobqueue_core.tasks.workload import Workload

# Seconds for which a paused worker has run no task, and its memory has not fallen below this part.
_PAUSED_FOR_GOOD, _HAS_FALLEN = 8, 0.98
# A pool stops after this many workers in a row that paused before they had finished any task.
_PAUSED_FROM_THE_START = 3
# Below this percentage of a core, a worker's parents only wait for their children.
_ONLY_WAITS = 20
_BETWEEN_LOOKS = 1


class _Pause(NamedTuple):
    """Since when a worker has been paused at about this much memory."""

    since: float
    memory: int


class Useless(SchedulerPlugin):
    """Finds workers that Dask has paused for good, and idle jobs with too little time left."""

    def __init__(
        self,
        scheduler: Scheduler,
        workload: Workload,
        lines: Lines,
        placement: Placement,
        parents: Parents,
        offers: Offers,
        warn: Callable[[str], None],
    ) -> None:
        self._scheduler, self._workload, self._lines = scheduler, workload, lines
        self._placement, self._parents, self._offers, self._warn = placement, parents, offers, warn
        self.restart_worker: Callable[[WorkerState], Awaitable[None]] | None = None
        """Saves a worker's results, and has its nanny start another."""
        self._looked_at = -math.inf
        self._pauses: dict[WorkerState, _Pause] = {}
        self._restarts: dict[WorkerState, asyncio.Future[None]] = {}
        self._restarted_parents: WeakSet[TaskState] = WeakSet()
        self._has_worked: set[str] = set()
        self._never_worked: Counter[str] = Counter()
        self._told: set[str] = set()
        scheduler.add_plugin(self, name="jobqueue-useless")

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if start == "processing" and finish != "released":
            self._has_worked.add(details.get("worker", ""))

    def review(self) -> None:
        if now() - self._looked_at >= _BETWEEN_LOOKS:
            self._looked_at = now()
            self._look_for_paused()
            self._look_for_old_jobs()

    def _look_for_paused(self) -> None:
        self._has_worked &= self._scheduler.workers.keys()
        pauses = {}
        for ws in self._scheduler.workers.values():
            if ws.status is Status.paused and ws not in self._restarts and self._does_nothing(ws):
                memory, pause = ws.metrics.get("memory", 0), self._pauses.get(ws)
                is_same = pause and memory >= _HAS_FALLEN * pause.memory
                pauses[ws] = pause if pause and is_same else _Pause(now(), memory)
        self._pauses = pauses
        for ws, pause in pauses.items():
            pool = self._offers.pool_of(ws)
            if pool and now() - pause.since >= _PAUSED_FOR_GOOD and self._workload.busy():
                self._replace(ws, pool)

    def _does_nothing(self, ws: WorkerState) -> bool:
        if not (ws.executing or ws.actors):
            return True
        is_idle = ws.metrics.get("cpu", 0) < _ONLY_WAITS
        are_parents = all(map(self._parents.is_parent, ws.executing))
        return is_idle and are_parents and self._workload.lacks_workers()

    def _replace(self, ws: WorkerState, pool: Pool) -> None:
        words = (
            "Dask has paused a worker that runs no task, yet holds "
            f"{format_bytes(ws.metrics.get('memory', 0))} of its {format_bytes(ws.memory_limit)}"
        )
        advice = "Raise memory=, or lower processes=."
        # A parent that holds the memory itself would be started again for ever.
        if ws.actors or not self._restarted_parents.isdisjoint(ws.executing):
            why = "It has an actor, or a task that waits for others, so it is not restarted."
            self._say_once(f"{pool.name} stays", f"{words}. Tasks wait for it. {why} {advice}")
            return
        self._restarted_parents.update(ws.executing)
        has_worked = ws.address in self._has_worked or ws.executing
        self._never_worked[pool.name] = 0 if has_worked else self._never_worked[pool.name] + 1
        if self._never_worked[pool.name] >= _PAUSED_FROM_THE_START:
            message = f"{words}. So it was with each new one. {advice}"
            pool.fleet.stop(StopReason(JobFailedError, message, cancels_queued=True))
        else:
            cause = "as when a library keeps memory"
            self._say_once(pool.name, f"{words}, {cause}. Such workers are restarted.")
        if self.restart_worker and ws.nanny and not pool.fleet.summary().stopped:
            self._restarts[ws] = asyncio.ensure_future(self.restart_worker(ws))
            self._restarts[ws].add_done_callback(lambda _: self._restarts.pop(ws))
        else:
            pool.fleet.renew(key_in(str(ws.name)), now(), "its worker was paused for good")

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._warn(message)

    def _look_for_old_jobs(self) -> None:
        placement = self._placement
        for line in self._lines:
            needs = self._lines.needs_of(line)
            if not needs.seconds or needs.held:
                continue
            able = [ws for ws in self._scheduler.running if placement.suits(ws, needs)]
            if any(placement.has_time(ws, needs) for ws in able):
                continue
            for ws in able:
                pool = self._offers.pool_of(ws)
                is_idle = not any(each.processing for each in self._offers.in_same_job(ws))
                if pool and is_idle and not (pool.fleet.waiting() or pool.fleet.has_leaving_jobs):
                    pool.fleet.renew(key_in(str(ws.name)), now(), "too old for a task that waits")
