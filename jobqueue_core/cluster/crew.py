"""One pool's workers, job by job, as the Dask scheduler knows them."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from dask.utils import format_bytes
from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import WorkerState

from jobqueue_core.cluster.recall import Recall
from jobqueue_core.cluster.workload import stimulus

_CHECK_INTERVAL = 0.1
_LEAST_MEMORY = 200 * 2**20


_removed: deque[str] = deque(maxlen=10_000)


def _is_news(record: logging.LogRecord) -> bool:
    """The last heartbeat of a worker that we removed can cross our message to it."""
    text = record.getMessage() if "unregistered worker" in str(record.msg) else ""
    return not (text and any(repr(address) in text for address in list(_removed)))


logging.getLogger("distributed.scheduler").addFilter(_is_news)


class Crew(SchedulerPlugin):
    def __init__(
        self,
        scheduler: Scheduler,
        recall: Recall,
        cluster_id: str,
        on_change: Callable[[str, tuple[str, ...], bool], None],
        warn: Callable[[str], None],
    ) -> None:
        """``on_change`` gets a job's key, its workers, and whether one has just retired."""
        self.scheduler = scheduler
        self._prefix = f"{cluster_id}-"
        self._on_change = on_change
        self._names: dict[str, dict[str, str]] = {}
        self._key_of: dict[str, str] = {}
        self._retiring: set[str] = set()
        self._transitions_seen = 0
        self._recall = recall
        self._warn, self._warned_of_memory = warn, False
        scheduler.add_plugin(self, name=f"jobqueue-{cluster_id}")

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        name = str(scheduler.workers[worker].name)
        if name.startswith(self._prefix):
            key = self._key_of[worker] = "-".join(name.split("-")[:3])
            self._names.setdefault(key, {})[worker] = name
            self._on_change(key, tuple(self._names[key].values()), False)
            limit = scheduler.workers[worker].memory_limit or _LEAST_MEMORY
            if limit < _LEAST_MEMORY and not self._warned_of_memory:
                self._warned_of_memory = True
                self._warn(
                    f"A worker has only {format_bytes(limit)} of memory, hardly enough to start. "
                    "It will pause or restart rather than work. Raise memory=, or lower processes=."
                )

    def log_event(self, topic: str, msg: Any) -> None:
        """Only the event, which comes first, says whether a removal was asked for."""
        if topic in self._key_of and isinstance(msg, dict) and msg.get("expected"):
            self._retiring.add(topic)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        if key := self._key_of.pop(worker, None):
            names = self._names[key]
            del names[worker]
            if not names:
                del self._names[key]
            self._on_change(key, tuple(names.values()), worker in self._retiring)
            self._retiring.discard(worker)

    @property
    def open(self) -> bool:
        return self.scheduler.status is Status.running

    @property
    def size(self) -> int:
        return len(self._key_of)

    def memory(self) -> tuple[int, int, int]:
        """The bytes of results that these workers hold, their limit, and their number."""
        workers = [ws for key in self._names for ws in self.workers(key)]
        return (
            sum(ws.nbytes for ws in workers),
            sum(ws.memory_limit or 0 for ws in workers),
            len(workers),
        )

    def busy(self) -> bool:
        """Whether there are tasks or results, or have been since the last call."""
        scheduler = self.scheduler
        seen, self._transitions_seen = self._transitions_seen, scheduler.transition_counter
        if seen != self._transitions_seen or scheduler.queued or scheduler.unrunnable:
            return True
        workers = scheduler.workers.values()
        return bool(scheduler.tasks) and any(ws.processing or ws.has_what for ws in workers)

    def work_waits(self) -> bool:
        """Whether one more worker would have a task to run."""
        scheduler = self.scheduler
        return bool(
            scheduler.queued
            or (scheduler.unrunnable and not scheduler.running)
            or any(
                len(ws.processing) - len(ws.long_running) > ws.nthreads for ws in scheduler.running
            )
        )

    def longest_task(self) -> float:
        """Seconds that the slowest kind of task now in hand has been seen to take."""
        kinds = self.scheduler.task_prefixes.values()
        in_hand = (kind for kind in kinds if kind.states.get("processing"))
        return max((max(kind.duration_average, kind.max_exec_time) for kind in in_hand), default=0)

    def least_busy_first(self) -> list[str]:
        def load(key: str) -> tuple[int, ...]:
            loads = ((len(ws.actors), len(ws.processing), ws.nbytes) for ws in self.workers(key))
            return tuple(map(sum, zip(*loads, strict=True)))

        return sorted(self._names, key=load)

    def idle_jobs(self) -> list[str]:
        """Jobs with no task or actor, of which Dask would spare every worker."""
        spare = set(self.scheduler.workers_to_close(n=len(self.scheduler.workers)))
        spare -= {ws.address for ws in self.scheduler.workers.values() if ws.actors}
        return [
            key
            for key in self.least_busy_first()
            if all(ws.address in spare and not ws.processing for ws in self.workers(key))
        ]

    async def drain(
        self, key: str, may_finish: Callable[[], bool], may_stay: Callable[[], bool]
    ) -> None:
        """Stop new tasks, let running ones finish, and move the results."""
        asked_at: dict[str, float] = {}
        while any(ws.processing for ws in self._pause(key)) and may_finish():
            for ws in self.workers(key):
                if asked_at.get(ws.address) != ws.last_seen:  # Once for each heartbeat.
                    asked_at[ws.address] = ws.last_seen
                    self._recall.ask(ws)
            await asyncio.sleep(_CHECK_INTERVAL)
        if any(ws.actors for ws in self.workers(key)) and may_stay():
            self._warn("A job that must leave holds Dask actors, which cannot move and are lost.")
        while (holders := self._sole_holders(key)) and may_stay():
            if self.scheduler.running:
                await self._hand_over(holders, may_stay)
            if self._sole_holders(key):
                await asyncio.sleep(5 * _CHECK_INTERVAL)

    async def dismiss(self, key: str) -> None:
        for ws in self._pause(key):
            # Dask's own close would wait half a minute for tasks that nobody will collect.
            message = {"op": "close", "reason": "jobqueue-dismissed", "executor_wait": False}
            self.scheduler.worker_send(ws.address, message)
            if ws.processing or (ws.has_what and not self.scheduler.running):
                # As "expected", so that no task is blamed for killing it, and no loss is an error.
                _removed.append(ws.address)
                await self.scheduler.remove_worker(
                    ws.address, stimulus_id=stimulus(), expected=True, close=False
                )

    def workers(self, key: str) -> list[WorkerState]:
        known = self.scheduler.workers
        return [known[address] for address in self._names.get(key, ()) if address in known]

    def _pause(self, key: str) -> list[WorkerState]:
        workers = self.workers(key)
        for ws in workers:
            if ws.status in (Status.running, Status.paused):
                status, cause = Status.closing_gracefully, stimulus()
                self.scheduler.handle_worker_status_change(status, ws, cause)
                message = {
                    "op": "worker-status-change",
                    "status": status.name,
                    "stimulus_id": cause,
                }
                self.scheduler.worker_send(ws.address, message)
        return workers

    def _sole_holders(self, key: str) -> list[str]:
        """Dask would be content with a copy on another worker that is leaving."""
        running = self.scheduler.running
        return [
            ws.address
            for ws in self._pause(key)
            if not ws.actors
            and any(not ts.actor and running.isdisjoint(ts.who_has or ()) for ts in ws.has_what)
        ]

    async def _hand_over(self, addresses: list[str], may_stay: Callable[[], bool]) -> None:
        copying = asyncio.ensure_future(
            self.scheduler.retire_workers(addresses, close_workers=False, remove=False)
        )
        # If time runs out, it ends by itself as the workers go.
        copying.add_done_callback(lambda done: done.cancelled() or done.exception())
        while not copying.done() and may_stay():
            await asyncio.wait([copying], timeout=_CHECK_INTERVAL)
