"""Replaces the workers that are paid for, but will never take the tasks that wait."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from dask.utils import format_bytes
from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import WorkerState

from jobqueue_core.errors import JobFailedError
from jobqueue_core.fleet import StopReason, key_in
from jobqueue_core.host.clock import now
from jobqueue_core.tasks.lines import Lines
from jobqueue_core.tasks.offers import Offers, Pool
from jobqueue_core.tasks.placement import Placement
from jobqueue_core.tasks.workload import Workload

# Seconds for which a paused worker has run no task, and its memory has not fallen below this part.
_PAUSED_FOR_GOOD, _HAS_FALLEN = 8, 0.98
# A pool stops after this many workers in a row that paused before they had finished any task.
_PAUSED_FROM_THE_START = 3
_BETWEEN_LOOKS = 1


class _Pause(NamedTuple):
    """Since when a worker has been paused at about this much memory."""

    since: float
    memory: int


class Useless:
    """Finds workers that Dask has paused for good, and idle jobs with too little time left."""

    def __init__(
        self,
        scheduler: Scheduler,
        workload: Workload,
        lines: Lines,
        placement: Placement,
        offers: Offers,
        warn: Callable[[str], None],
    ) -> None:
        self._scheduler, self._workload, self._lines = scheduler, workload, lines
        self._placement, self._offers, self._warn = placement, offers, warn
        self.restart: Callable[[WorkerState], Awaitable[None]] | None = None
        """Saves a worker's results, and has its nanny start another."""
        self._looked_at = -math.inf
        self._pauses: dict[WorkerState, _Pause] = {}
        self._restarts: set[asyncio.Future[Any]] = set()
        self._has_worked: set[WorkerState] = set()
        self._never_worked: Counter[str] = Counter()
        self._told: set[str] = set()

    def review(self) -> None:
        if now() - self._looked_at >= _BETWEEN_LOOKS:
            self._looked_at = now()
            self._look_for_paused()
            self._look_for_old_jobs()

    def _look_for_paused(self) -> None:
        workers, pauses = self._scheduler.workers.values(), {}
        self._has_worked = {
            ws for ws in workers if ws in self._has_worked or ws.executing or ws.has_what
        }
        for ws in workers:
            if ws.status is Status.paused and not ws.executing and not ws.actors:
                memory, pause = ws.metrics.get("memory", 0), self._pauses.get(ws)
                is_same = pause and memory >= _HAS_FALLEN * pause.memory
                pauses[ws] = pause if pause and is_same else _Pause(now(), memory)
        self._pauses = pauses
        for ws, pause in pauses.items():
            pool = self._offers.pool_of(ws)
            if pool and now() - pause.since >= _PAUSED_FOR_GOOD and self._workload.busy():
                self._replace(ws, pool, pause.memory)

    def _replace(self, ws: WorkerState, pool: Pool, memory: int) -> None:
        words = (
            f"Dask has paused a worker that runs no task, yet holds {format_bytes(memory)} of its "
            f"{format_bytes(ws.memory_limit)}"
        )
        self._never_worked[pool.name] = (
            0 if ws in self._has_worked else self._never_worked[pool.name] + 1
        )
        if self._never_worked[pool.name] >= _PAUSED_FROM_THE_START:
            message = f"{words}. So it was with each new one. Raise memory=, or lower processes=."
            pool.fleet.stop(StopReason(JobFailedError, message, cancels_queued=True))
        elif pool.name not in self._told:
            self._told.add(pool.name)
            self._warn(f"{words}, as when a library keeps memory. Such workers are restarted.")
        if self.restart and ws.nanny and not pool.fleet.summary().stopped:
            restart = asyncio.ensure_future(self.restart(ws))
            self._restarts.add(restart)
            restart.add_done_callback(self._restarts.discard)
        else:
            pool.fleet.renew(key_in(str(ws.name)), now(), "its worker was paused for good")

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
