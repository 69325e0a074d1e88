"""Parks the results that would cost much to make again, in case their job dies without notice."""

from __future__ import annotations

import asyncio
import math
import time
from collections import OrderedDict
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.dask_features import Feature
from jobqueue_core.results.parking import NODE_RATE, Parking, after_scatter
from jobqueue_core.results.store import Store

INSURING = Feature(
    "the results of a job that dies without notice are computed again",
    {
        "scheduler:clients": "Those that stand for published datasets.",
        "distributed.scheduler:ClientState.wants_what": "Their results.",
        "distributed.scheduler:TaskState.has_lost_dependencies": "It cannot be computed again.",
    },
)

# Seconds for which a result must have lived. Most that will be released soon are gone by then.
_AGE = 3
# One whose dependent still waits for this many others will not be.
_MANY_INPUTS = 32
# It is written if it would take this many times longer to make again,
_GAIN = 10
# where to write even the smallest takes these seconds.
_LEAST_TO_WRITE = 0.002
_BETWEEN_ROUNDS, _MOST_PER_ROUND = 0.2, 5000
# Each is a call from this process, and a sync of a file. With more workers, each writes less often.
_WRITERS_PER_ROUND = 32
# Seconds that a task waits for its worker's results to be written.
_TO_SECURE = 10


class Insurance(SchedulerPlugin):
    """Follows what each result has cost, and has each worker write its own."""

    def __init__(self, scheduler: Scheduler, store: Store, parking: Parking) -> None:
        self._scheduler, self._store, self._parking = scheduler, store, parking
        self._seconds: dict[Key, float] = {}
        """For results in memory, the work since anything that they came from was parked."""
        self._precious: set[Key] = set()
        """These are written whatever they cost."""
        self._due: OrderedDict[Key, float] = OrderedDict()
        self._urgent: OrderedDict[Key, float] = OrderedDict()
        """The same, for those that need not age."""
        self._writing: dict[str, asyncio.Future[None]] = {}
        self._securing_since: dict[str, float] = {}
        self._published: set[str] = set()
        self._reviewed_at = -math.inf
        after_scatter(scheduler, self.insist)
        scheduler.add_plugin(self, name="jobqueue-insurance")

    def insist(self, key: Key) -> None:
        """Write it as soon as it exists."""
        self._precious.add(key)
        if self._scheduler.tasks[key].state == "memory":
            self._hurry(key)

    def is_due(self, ts: TaskState) -> bool:
        return ts.key in self._due or ts.key in self._urgent

    def is_secured(self, ws: WorkerState) -> bool:
        """Whether what it holds has been written, if that is worth it. If not, that comes next."""
        due = [ts.key for ts in ws.has_what if self.is_due(ts)]
        for key in due:
            self._hurry(key)
        since = self._securing_since.setdefault(ws.address, time.monotonic())
        if (due or ws.address in self._writing) and time.monotonic() - since < _TO_SECURE:
            return False
        del self._securing_since[ws.address]
        return True

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        self._securing_since.pop(worker, None)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "memory" and start != "memory":
            self._arrived(self._scheduler.tasks[key], details.get("startstops", ()))
        elif start == "memory":
            self._seconds.pop(key, None)
            self._due.pop(key, None)
            self._urgent.pop(key, None)
        if finish == "forgotten":
            self._precious.discard(key)
            for dependent in self._scheduler.tasks[key].dependents:
                if dependent.has_lost_dependencies and dependent.state == "memory":
                    self._precious.add(dependent.key)
                    self._due.setdefault(dependent.key, time.monotonic() + _AGE)

    def review(self) -> None:
        now = time.monotonic()
        if now - self._reviewed_at < _BETWEEN_ROUNDS:
            return
        self._reviewed_at = now
        self._look_for_published()
        chosen: dict[str, list[TaskState]] = {}
        room = 0 if self._store.failure else self._store.room(for_insurance=True)

        def may_write(address: str) -> bool:
            has_turn = address in chosen or len(chosen) < _WRITERS_PER_ROUND
            return has_turn and address not in self._writing

        for queue in (self._urgent, self._due) if room > 0 else ():
            for _ in range(min(len(queue), _MOST_PER_ROUND)):
                if next(iter(queue.values())) > now:
                    break
                ts = self._scheduler.tasks[queue.popitem(last=False)[0]]
                if self._parking.has(ts) or ts.actor:
                    continue
                holders = (ws.address for ws in ts.who_has or () if may_write(ws.address))
                if ts.get_nbytes() <= room and (address := next(holders, None)):
                    room -= ts.get_nbytes()
                    chosen.setdefault(address, []).append(ts)
                else:
                    queue[ts.key] = now
        for address, results in chosen.items():
            self._writing[address] = asyncio.ensure_future(self._write(address, results))

    def stop(self) -> None:
        for writing in self._writing.values():
            writing.cancel()

    def _arrived(self, ts: TaskState, steps: Any) -> None:
        seconds = sum(step["stop"] - step["start"] for step in steps if step["action"] == "compute")
        # To make it again takes all of any one input. Otherwise its siblings share their cost.
        largest = shares = 0.0
        for source in ts.dependencies:
            if not self._parking.has(source):
                cost = self._seconds.get(source.key, 0)
                largest, shares = max(largest, cost), shares + cost / len(source.dependents)
        self._seconds[ts.key] = seconds + max(largest, shares)
        if ts.key in self._precious:
            self.insist(ts.key)
        elif ts.get_nbytes() <= self._worth(ts):
            if _will_last(ts):
                self._hurry(ts.key)
            else:
                self._due[ts.key] = time.monotonic() + _AGE

    def _hurry(self, key: Key) -> None:
        self._due.pop(key, None)
        self._urgent.setdefault(key, -math.inf)

    def _worth(self, ts: TaskState) -> float:
        """The most bytes that it is worth writing."""
        if ts.key in self._precious:
            return math.inf
        return (self._seconds.get(ts.key, 0) / _GAIN - _LEAST_TO_WRITE) * NODE_RATE

    async def _write(self, address: str, results: list[TaskState]) -> None:
        try:
            again = await self._parking.write(address, results, self._worth)
        finally:
            del self._writing[address]
        if failure := self._store.failure:
            again = results
            self._store.say_once(f"Results would be lost if their jobs were killed: {failure}.")
        for ts in again:
            if ts.state == "memory":
                self._due[ts.key] = time.monotonic() + _AGE

    def _look_for_published(self) -> None:
        clients = self._scheduler.clients
        published = {name for name in clients if name.startswith("published-")}
        for name in published - self._published:
            for ts in clients[name].wants_what:
                self.insist(ts.key)
        self._published = published


def _will_last(ts: TaskState) -> bool:
    """A result of a sweep that is still under way, which a client or one last task waits for."""
    states = ts.group.states
    if not (states["processing"] or states["queued"] or states["no-worker"]):
        return False
    waiter = next(iter(ts.waiters or ()), None)
    return bool(ts.who_wants) or bool(waiter and len(waiter.waiting_on or ()) > _MANY_INPUTS)
