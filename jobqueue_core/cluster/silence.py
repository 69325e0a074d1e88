"""Tells a node that has crashed or frozen from a worker that is merely busy.

A task that holds Python's lock keeps its worker from sending heartbeats, which is why Dask waits
five minutes for one. The worker's nanny is another process, and answers for as long as the node
runs it. While it does, the task is left to run.
"""

# Dask's connections have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable

import dask.config
from distributed import Scheduler
from distributed.scheduler import WorkerState

from jobqueue_core.cluster.workers import PoolWorkers
from jobqueue_core.dask_features import Feature
from jobqueue_core.tasks import likely_running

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
# The longest silence, in seconds, that Dask gets to see of a worker that is suspended or busy.
_EXCUSED_SHOWS_AS = 60


class SilenceWatch:
    """Calls the nannies of one pool's silent workers."""

    def __init__(
        self, scheduler: Scheduler, workers: PoolWorkers, warn: Callable[[str], None]
    ) -> None:
        self._scheduler, self._workers, self._warn = scheduler, workers, warn
        self._may_excuse, self._has_warned = not _user_has_set_a_limit(), False
        self._nannies_answer: bool | None = None
        """Behind a firewall they never do, and their silence then means nothing."""

    def excuse(self, keys: Iterable[str]) -> None:
        """These jobs are suspended. Dask would drop their workers after five silent minutes."""
        for key in keys:
            for ws in self._workers.of_job(key):
                _excuse(ws)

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
        answering = {node for node, answered in zip(silent, answers, strict=True) if answered}
        for key, ws in watched if self._may_excuse else ():
            if (key, ws.host) in answering and ws.processing and _silence(ws) > _EXCUSED_SHOWS_AS:
                self._leave_to_run(ws)
        return {node[0]: _silence(ws) for node, ws in silent.items() if node not in answering}

    def _leave_to_run(self, ws: WorkerState) -> None:
        # As its heartbeats would, so that a task which is too long for every job comes to fail.
        for ts in likely_running(ws, more=1):
            ws.executing[ts] = ws.executing.get(ts, 0) + _silence(ws) - _EXCUSED_SHOWS_AS
        _excuse(ws)
        if not self._has_warned:
            self._has_warned = True
            self._warn(
                f"A task keeps its worker on {ws.host} from answering, as compiled code does that "
                "holds Python's lock. It is left to run, and the worker's other tasks wait for it."
            )

    async def _answers(self, ws: WorkerState) -> bool:
        try:
            await asyncio.wait_for(self._scheduler.rpc(ws.nanny).identity(), _ANSWER_WITHIN)
        except (OSError, asyncio.TimeoutError):
            return False
        return True


def _user_has_set_a_limit() -> bool:
    key, defaults = "distributed.scheduler.worker-ttl", dask.config.merge(*dask.config.defaults)
    return bool(dask.config.get(key) != dask.config.get(key, config=defaults))


def _excuse(ws: WorkerState) -> None:
    ws.last_seen = max(ws.last_seen, time.time() - _EXCUSED_SHOWS_AS)


def _silence(ws: WorkerState) -> float:
    return time.time() - ws.last_seen
