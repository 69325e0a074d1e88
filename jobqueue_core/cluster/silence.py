"""Tells a node that has crashed or frozen from a worker that is merely busy.

A task that holds Python's lock keeps its worker from sending heartbeats, which is why Dask waits
five minutes for one. The worker's nanny is another process, and answers for as long as the node
runs it.
"""

# Dask's connections have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable

from distributed import Scheduler
from distributed.scheduler import WorkerState

from jobqueue_core.cluster.workers import PoolWorkers
from jobqueue_core.dask_features import Feature

SILENCE = Feature(
    "a crashed node is noticed only after five minutes",
    {
        "scheduler:rpc": "Calls a nanny.",
        "distributed.scheduler:WorkerState.last_seen": "The latest heartbeat.",
    },
)

# Even in a large cluster, a worker sends a heartbeat every few seconds.
_SILENT_AFTER = 15
_ANSWER_WITHIN = 10
# The longest silence, in seconds, that Dask gets to see of a suspended worker.
_SUSPENDED_SHOWS_AS = 60


class SilenceWatch:
    """Calls the nannies of one pool's silent workers."""

    def __init__(self, scheduler: Scheduler, workers: PoolWorkers) -> None:
        self._scheduler, self._workers = scheduler, workers
        self._nannies_answer: bool | None = None
        """Behind a firewall they never do, and their silence then means nothing."""

    def excuse(self, keys: Iterable[str]) -> None:
        """These jobs are suspended. Dask would drop their workers after five silent minutes."""
        for key in keys:
            for ws in self._workers.of_job(key):
                ws.last_seen = max(ws.last_seen, time.time() - _SUSPENDED_SHOWS_AS)

    async def unresponsive(self) -> dict[str, float]:
        """For each job with a node that does not answer, the seconds since it was last heard."""
        watched = [(key, ws) for key, ws in self._workers.all() if ws.nanny]
        if not watched:
            return {}
        if self._nannies_answer is None:
            _, first = watched[0]
            answered = await self._answers(first)
            if answered or _silence(first) < _SILENT_AFTER / 2:  # Or else it has died meanwhile.
                self._nannies_answer = answered
        if not self._nannies_answer:
            return {}
        silent = {(key, ws.host): ws for key, ws in watched if _silence(ws) >= _SILENT_AFTER}
        answers = await asyncio.gather(*map(self._answers, silent.values()))
        return {
            key: _silence(ws)
            for ((key, _), ws), answered in zip(silent.items(), answers, strict=True)
            if not answered
        }

    async def _answers(self, ws: WorkerState) -> bool:
        try:
            await asyncio.wait_for(self._scheduler.rpc(ws.nanny).identity(), _ANSWER_WITHIN)
        except (OSError, asyncio.TimeoutError):
            return False
        return True


def _silence(ws: WorkerState) -> float:
    return time.time() - ws.last_seen
