"""Takes a job's workers out of the cluster without losing their work."""

from __future__ import annotations

import asyncio
import functools
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.results.insurance import Insurance
from jobqueue_core.results.iterators import Iterators
from jobqueue_core.results.losses import Losses
from jobqueue_core.results.parking import Parking, free_on_worker
from jobqueue_core.results.pausing import WorkerControl
from jobqueue_core.results.retiring import Retiring
from jobqueue_core.tasks import stimulus

_CHECK_INTERVAL = 0.1
# While no worker can take a job's results, or a copy has failed.
_RETRY_INTERVAL = 0.5
# Seconds between two visits to all of a job's results, while they are being copied.
_BETWEEN_LOOKS = 1
# Of a worker's limit. While a result arrives, it may take twice its size.
_SAFE_TO_TAKE = 1 / 3
_REMOVALS_REMEMBERED = 10_000
_TO_SAVE_BEFORE_A_RESTART = 120

JobWorkers = Callable[[], list[WorkerState]]
"""Gives the workers that one job has at that moment. A nanny may restart one during a drain."""


class Drainer:
    """Drains and shuts down the jobs of all pools."""

    def __init__(
        self,
        scheduler: Scheduler,
        control: WorkerControl,
        parking: Parking,
        insurance: Insurance | None,
        iterators: Iterators,
        losses: Losses,
    ) -> None:
        self._scheduler, self._control, self._iterators = scheduler, control, iterators
        self._parking, self._insurance, self._losses = parking, insurance, losses
        self._retiring = Retiring(scheduler)
        self._removed: deque[str] = deque(maxlen=_REMOVALS_REMEMBERED)

    async def finish_tasks(self, workers: JobWorkers, may_wait: Callable[[], bool]) -> None:
        """Stop new tasks, and let running ones finish."""
        asked_at: dict[str, float] = {}
        while any(ws.processing for ws in self._paused(workers)) and may_wait():
            for ws in workers():
                if asked_at.get(ws.address) != ws.last_seen:  # Once for each heartbeat.
                    asked_at[ws.address] = ws.last_seen
                    self._control.reclaim_tasks(ws)
            await asyncio.sleep(_CHECK_INTERVAL)

    async def save_results(
        self, workers: JobWorkers, seconds_left: Callable[[], float], may_wait: Callable[[], bool]
    ) -> None:
        """Give them to other workers, or else park them. ``may_wait`` for a worker to come."""
        while self._at_risk(workers) and seconds_left() > 0:
            if self._insurance:  # Those would be written anyway, so to copy them gains nothing.
                await self._park(workers, seconds_left, only=self._insurance.is_due)
            await self._park_too_large(workers, seconds_left)
            await self._hand_over(workers, seconds_left)
            tried = set().union(*self._at_risk(workers).values())
            could_park_more = await self._park(workers, seconds_left)
            left = set().union(*self._at_risk(workers).values())  # A task may have ended since.
            if not left or not (could_park_more or left - tried or may_wait()):
                return
            await asyncio.sleep(_RETRY_INTERVAL)

    async def restart_worker(self, ws: WorkerState) -> None:
        """Have its nanny start another in its place."""

        def workers() -> list[WorkerState]:
            return [ws] if self._scheduler.workers.get(ws.address) is ws else []

        end = time.monotonic() + _TO_SAVE_BEFORE_A_RESTART
        await self.save_results(workers, lambda: end - time.monotonic(), lambda: False)
        if workers():
            self._losses.expect(ws.address, "their worker was paused for good, and was restarted.")
            self._control.close(ws, with_nanny=False)
            await self._remove(ws)

    def save_before_retiring(self) -> None:
        """A worker's ``--lifetime``, or the user, may retire one that has no other to give to."""
        retire = self._scheduler.handlers["retire_workers"]

        @functools.wraps(retire)
        async def retire_workers(**message: Any) -> Any:
            known = self._scheduler.workers
            leaving = [known[each] for each in message.get("workers") or () if each in known]

            def workers() -> list[WorkerState]:
                return [ws for ws in leaving if known.get(ws.address) is ws]

            copies = []
            if not self.others_take_tasks(workers):
                held = {ws.address: [ts for ts in ws.has_what if not ts.actor] for ws in leaving}
                parking = asyncio.gather(*(self._parking.park(*each) for each in held.items()))
                await asyncio.wait([parking], timeout=_TO_SAVE_BEFORE_A_RESTART)
                copies = [
                    (ts, ws) for ws in workers() for ts in ws.has_what if self._parking.has(ts)
                ]
            for ts, ws in copies:  # Dask would not let the last copy go.
                self._scheduler.remove_replica(ts, ws)
            try:
                return await retire(**message)
            finally:
                for ts, ws in copies:
                    if known.get(ws.address) is ws:
                        self._count_again(ts, ws)

        self._scheduler.handlers["retire_workers"] = retire_workers

    def _count_again(self, ts: TaskState, ws: WorkerState) -> None:
        """The worker has stayed, and would keep a copy that Dask does not know of for ever."""
        now = self._scheduler.tasks.get(ts.key)
        if ts.state == "memory" and ts not in ws.has_what:
            self._scheduler.add_replica(ts, ws)
        elif now not in ws.has_what and now not in ws.processing:
            free_on_worker(self._scheduler, ws, ts.key)

    def others_take_tasks(self, workers: JobWorkers) -> bool:
        return bool(self._scheduler.running.difference(workers()))

    def would_lose_work(self, workers: JobWorkers) -> bool:
        return any(ws.processing for ws in workers()) or bool(self._at_risk(workers))

    async def shut_down(self, workers: JobWorkers, why_lost: str | None = None) -> None:
        """``why_lost`` is what to tell the user of any results that go with them."""
        for ws in self._paused(workers):
            if why_lost is not None:
                self._losses.expect(ws.address, why_lost)
            self._control.close(ws)
            if ws.processing or ws.has_what:
                await self._remove(ws)

    async def evict(self, workers: JobWorkers) -> None:
        """Do not wait for them to leave, since they may be frozen."""
        await self.shut_down(workers)
        for ws in workers():
            await self._remove(ws)

    def is_worth_logging(self, record: logging.LogRecord) -> bool:
        """The last heartbeat of a worker that we removed can cross our message to it."""
        if "unregistered worker" not in str(record.msg):
            return True
        text = record.getMessage()
        return not any(repr(address) in text for address in list(self._removed))

    def _paused(self, workers: JobWorkers) -> list[WorkerState]:
        """The job's workers, after any that still took tasks have been stopped from doing so."""
        current = workers()
        for ws in current:
            self._control.pause(ws)
        return current

    async def _remove(self, ws: WorkerState) -> None:
        # As "expected", so that no task is blamed for killing it.
        self._removed.append(ws.address)
        await self._scheduler.remove_worker(
            ws.address, stimulus_id=stimulus(), expected=True, close=False
        )

    def _at_risk(self, workers: JobWorkers) -> dict[str, list[TaskState]]:
        """Results by worker. Dask would be content with a copy on another that is leaving."""
        leaving = self._paused(workers)
        staying = self._scheduler.running.difference(leaving)

        def is_safe(ts: TaskState) -> bool:
            if self._iterators.is_begun(ts):  # No copy would be of use.
                return True
            return self._parking.has(ts) or not staying.isdisjoint(ts.who_has or ())

        held = {
            ws.address: [ts for ts in ws.has_what if not (ts.actor or is_safe(ts))]
            for ws in leaving
        }
        return {address: results for address, results in held.items() if results}

    def _too_large(self, workers: JobWorkers) -> dict[str, list[TaskState]]:
        """Results by worker. Dask would copy them to a smaller worker, and so kill it."""
        staying = self._scheduler.running.difference(workers())
        smallest = min((ws.memory_limit or math.inf for ws in staying), default=math.inf)

        def is_too_large(ts: TaskState) -> bool:
            is_large = ts.get_nbytes() > _SAFE_TO_TAKE * smallest
            return is_large and staying.isdisjoint(ts.who_has or ())

        held = {
            ws.address: list(filter(is_too_large, ws.has_what))
            for ws in workers()
            if smallest < (ws.memory_limit or math.inf)
        }
        return {address: results for address, results in held.items() if results}

    async def _park_too_large(self, workers: JobWorkers, seconds_left: Callable[[], float]) -> None:
        """Dask then no longer counts the leaving worker's copies, and so does not move them."""
        if results := set().union(*self._too_large(workers).values()):
            await self._park(workers, seconds_left, only=results.__contains__)
            for ws in workers():
                for ts in filter(self._parking.has, results.intersection(ws.has_what)):
                    self._scheduler.remove_replica(ts, ws)

    async def _hand_over(self, workers: JobWorkers, seconds_left: Callable[[], float]) -> None:
        scheduler = self._scheduler
        # Dask refuses to retire a worker that holds an actor.
        at_risk = self._at_risk(workers)
        too_large = {} if self._parking.obstacle() else self._too_large(workers)
        holders = [
            each for each in at_risk if not (scheduler.workers[each].actors or each in too_large)
        ]
        if not holders or not self.others_take_tasks(workers):
            return
        # The other workers may be full or frozen, so some of the time is kept for parking.
        kept = 0 if self._parking.obstacle() else seconds_left() / 2
        results = sum(len(at_risk[each]) for each in holders)
        batch = self._retiring.copy_from(holders, results, seconds_left() - kept)
        look_at = time.monotonic() + _BETWEEN_LOOKS
        while not batch.ended.done() and seconds_left() > kept:
            await asyncio.wait([batch.ended], timeout=_CHECK_INTERVAL)
            if batch.has_begun and time.monotonic() >= look_at:  # Others in it may take longer.
                if not self._at_risk(workers):
                    return
                look_at = time.monotonic() + _BETWEEN_LOOKS

    async def _park(
        self,
        workers: JobWorkers,
        seconds_left: Callable[[], float],
        only: Callable[[TaskState], bool] = lambda ts: True,
    ) -> bool:
        """Returns whether another attempt could park more."""
        at_risk = {
            address: list(filter(only, held)) for address, held in self._at_risk(workers).items()
        }
        copying = asyncio.gather(*(self._parking.park(*each) for each in at_risk.items()))
        try:
            while not copying.done() and seconds_left() > 0 and workers():
                await asyncio.wait([copying], timeout=_CHECK_INTERVAL)
            return copying.done() and any(copying.result())
        finally:
            copying.cancel()
            copying.add_done_callback(lambda done: done.cancelled() or done.exception())
