"""Parks the results that would cost much to make again, in case their job dies without notice."""

from __future__ import annotations

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.dask_features import Feature
from jobqueue_core.results.parking import NODE_RATE, Parking, after_scatter
from jobqueue_core.results.store import Store
from jobqueue_core.results.tokens import is_token

INSURING = Feature(
    "the results of a job that dies without notice are computed again",
    {
        "scheduler:client_desires_keys": "Patched, to hear what is published.",
        "scheduler:stream_handlers.client-desires-keys": "The same, for fire_and_forget.",
        "distributed.scheduler:TaskState.has_lost_dependencies": "It cannot be computed again.",
    },
)

PUBLISHED = "published-"
"""How the names begin of the clients that stand for datasets."""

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
# The call costs more than a megabyte does, so a worker's results are gathered for these seconds,
_BETWEEN_WRITES = 1
# except for this long after one was lost before its turn.
_AFTER_A_LOSS = 3600
# Seconds that a task waits for its worker's results to be written.
_TO_SECURE = 10
# With this many seconds of work in it, one need not age. In a chain of short steps, none would.
_MUCH_WORK = 10
# For retained results: seconds between two looks at one, and for one round, and tasks to follow.
_BETWEEN_LOOKS, _LONGEST_REVIEW, _MOST_STEPS = 1, 0.02, 5000


@dataclass(slots=True)
class _Cost:
    """The seconds of work in one result."""

    since_parked: float
    """Since anything that it came from was parked."""
    in_all: float
    made_at: float


_UNKNOWN = _Cost(0, math.inf, 0)
"""For what was scattered, or stored by an earlier owner."""


class Insurance(SchedulerPlugin):
    """Follows what each result has cost, and has each worker write its own."""

    def __init__(self, scheduler: Scheduler, store: Store, parking: Parking) -> None:
        self._scheduler, self._store, self._parking = scheduler, store, parking
        self._costs: dict[Key, _Cost] = {}
        """Of results that are in memory or retained."""
        self._precious: set[Key] = set()
        """These are written whatever they cost."""
        self._due: OrderedDict[Key, float] = OrderedDict()
        self._urgent: OrderedDict[Key, float] = OrderedDict()
        """The same, for those that need not age."""
        self._writing: dict[str, asyncio.Future[None]] = {}
        self._being_written: set[Key] = set()
        self._next_write_at: dict[str, float] = {}
        self._securing_since: dict[str, float] = {}
        self._reviewed_at = self._lost_at = -math.inf
        after_scatter(scheduler, self.insist)
        after_wanting(scheduler, self._wanted)
        scheduler.add_plugin(self, name="jobqueue-insurance")

    def insist(self, key: Key) -> None:
        """Write it as soon as it exists."""
        self._precious.add(key)
        if self._scheduler.tasks[key].state == "memory":
            self._hurry(key)

    def is_due(self, ts: TaskState) -> bool:
        return ts.key in self._due or ts.key in self._urgent

    def is_writing(self, ts: TaskState) -> bool:
        """Or about to. It is not while the disk fails, or has no room for it."""
        is_next = ts.key in self._urgent and not self._store.failure
        return is_next or ts.key in self._being_written or self._store.is_arriving(ts.key)

    def is_secured(self, ws: WorkerState) -> bool:
        """Whether what it holds has been written, if that is worth it. If not, that comes next."""
        due = [ts.key for ts in ws.has_what if self.is_due(ts)]
        for key in due:
            self._hurry(key)
        self._next_write_at.pop(ws.address, None)
        since = self._securing_since.setdefault(ws.address, time.monotonic())
        if (due or ws.address in self._writing) and time.monotonic() - since < _TO_SECURE:
            return False
        del self._securing_since[ws.address]
        return True

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        self._securing_since.pop(worker, None)
        self._next_write_at.pop(worker, None)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "memory" and start != "memory":
            self._arrived(self._scheduler.tasks[key], details.get("startstops", ()))
        elif start == "memory":
            if key not in self._parking.retained:
                self._costs.pop(key, None)
            self._due.pop(key, None)
            ts = self._scheduler.tasks[key]
            if self._urgent.pop(key, None) is not None and (ts.who_wants or ts.waiters):
                self._lost_at = time.monotonic()
        if finish == "forgotten":
            self._precious.discard(key)
            self._costs.pop(key, None)
            for dependent in self._scheduler.tasks[key].dependents:
                if dependent.has_lost_dependencies and dependent.state == "memory":
                    self._precious.add(dependent.key)
                    self._hurry(dependent.key)

    def review(self) -> None:
        now = time.monotonic()
        if now - self._reviewed_at < _BETWEEN_ROUNDS:
            return
        self._reviewed_at = now
        self._review_retained(now)
        while self._parking.given_back:
            given = self._scheduler.tasks.get(self._parking.given_back.pop())
            if given and given.state == "memory":
                self._due[given.key] = now + _AGE
        chosen: dict[str, list[TaskState]] = {}
        rooms = [self._store.room(for_insurance=is_optional) for is_optional in (False, True)]

        def may_write(address: str, key: Key) -> bool:
            is_time = key in self._precious or now >= self._next_write_at.get(address, now)
            has_turn = address in chosen or (is_time and len(chosen) < _WRITERS_PER_ROUND)
            return has_turn and address not in self._writing

        taken = 0
        for queue in () if self._store.failure else (self._urgent, self._due):
            for _ in range(min(len(queue), _MOST_PER_ROUND)):
                if next(iter(queue.values())) > now:
                    break
                ts = self._scheduler.tasks[queue.popitem(last=False)[0]]
                if self._parking.has(ts) or ts.actor:
                    continue
                holders = (ws.address for ws in ts.who_has or () if may_write(ws.address, ts.key))
                if taken + ts.get_nbytes() > rooms[ts.key not in self._precious]:
                    self._store.say_once(
                        "Some results would be lost if their jobs were killed: "
                        f"{self._store.lack_of_insurance}."
                    )
                    self._due[ts.key] = now + _AGE
                elif address := next(holders, None):
                    taken += ts.get_nbytes()
                    chosen.setdefault(address, []).append(ts)
                else:  # It has aged, and must not wait behind those that have yet to.
                    self._urgent[ts.key] = now
        for address, results in chosen.items():
            # One that was only called for a precious result must not put off the others again.
            if now - self._lost_at > _AFTER_A_LOSS and now >= self._next_write_at.get(address, now):
                self._next_write_at[address] = now + _BETWEEN_WRITES
            self._being_written.update(ts.key for ts in results)
            self._writing[address] = asyncio.ensure_future(self._write(address, results))

    def stop(self) -> None:
        for writing in self._writing.values():
            writing.cancel()

    def _arrived(self, ts: TaskState, steps: Any) -> None:
        seconds = sum(step["stop"] - step["start"] for step in steps if step["action"] == "compute")
        if self._parking.has(ts):  # It was retained.
            return
        sources = [(each, self._costs.get(each.key, _UNKNOWN)) for each in ts.dependencies]
        unparked = [
            (c.since_parked, len(s.dependents))
            for s, c in sources
            if is_token(s) or not self._parking.has_or_will(s)
        ]
        in_all = _inherited([(cost.in_all, len(each.dependents)) for each, cost in sources])
        cost = _Cost(seconds + _inherited(unparked), seconds + in_all, time.monotonic())
        self._costs[ts.key] = cost
        if ts.key in self._precious:
            self._hurry(ts.key)
        elif ts.get_nbytes() <= _bytes_worth(cost.since_parked) and not is_token(ts):
            if cost.since_parked >= _MUCH_WORK or _will_last(ts):
                self._hurry(ts.key)
            else:
                self._due[ts.key] = cost.made_at + _AGE

    def _hurry(self, key: Key) -> None:
        self._due.pop(key, None)
        self._urgent.setdefault(key, -math.inf)

    def _worth(self, ts: TaskState) -> float:
        """The most bytes that it is worth writing."""
        if ts.key in self._precious:
            return math.inf
        return _bytes_worth(self._costs[ts.key].since_parked if ts.key in self._costs else 0)

    def _review_retained(self, now: float) -> None:
        retained = self._parking.retained
        while (
            retained
            and next(iter(retained.values())) <= now
            and time.monotonic() < now + _LONGEST_REVIEW
        ):
            key = next(iter(retained))
            if self._is_needed(self._scheduler.tasks[key], now):
                retained[key] = now + _BETWEEN_LOOKS
                retained.move_to_end(key)
            else:
                self._parking.forget(key)
                self._costs.pop(key, None)

    def _is_needed(self, retained: TaskState, now: float) -> bool:
        """Whether anything that was made from it would need it again, if all jobs died now."""
        seconds = self._costs.get(retained.key, _UNKNOWN).in_all
        ahead, seen, is_needed = list(retained.dependents), set(), False
        while ahead:
            ts = ahead.pop()
            is_lasting = self._parking.has(ts) and (ts.key in self._precious or not is_token(ts))
            if ts in seen or is_lasting:
                continue
            seen.add(ts)
            if is_only_a_step(ts) and len(seen) < _MOST_STEPS:
                ahead += ts.dependents
            elif ts.state != "memory" or is_token(ts):
                return True
            elif ts.get_nbytes() <= _bytes_worth(seconds) and (cost := self._costs.get(ts.key)):
                is_needed = True
                # It takes the other's place, once it has lasted long enough to be worth the write.
                has_lasted = now - cost.made_at >= max(_AGE, _GAIN * ts.get_nbytes() / NODE_RATE)
                if has_lasted and cost.since_parked < seconds:
                    cost.since_parked = seconds
                    self._hurry(ts.key)
        return is_needed

    async def _write(self, address: str, results: list[TaskState]) -> None:
        try:
            again = await self._parking.write(address, results, self._worth)
        finally:
            del self._writing[address]
            self._being_written.difference_update(ts.key for ts in results)
        if failure := self._store.failure:
            again = results
            self._store.say_once(f"Results would be lost if their jobs were killed: {failure}.")
        for ts in again:
            if ts.state == "memory":
                self._due[ts.key] = time.monotonic() + _AGE

    def _wanted(self, keys: Collection[Key], client: str) -> None:
        for key in keys if client.startswith(PUBLISHED) else ():
            if key in self._scheduler.tasks:
                self.insist(key)


def is_only_a_step(ts: TaskState) -> bool:
    """Whether it will run only if a dependent is to. A dataset that failed may be retried."""
    return ts.state == "released" or (ts.state == "erred" and not is_published(ts))


def is_published(ts: TaskState) -> bool:
    return any(each.client_key.startswith(PUBLISHED) for each in ts.who_wants or ())


def after_wanting(scheduler: Any, then: Callable[[Collection[Key], str], None]) -> None:
    """Whenever a client, which may only stand for a dataset, comes to want some keys."""
    desire = scheduler.client_desires_keys

    def client_desires_keys(keys: Collection[Key], client: str) -> None:
        desire(keys, client)
        then(keys, client)

    scheduler.client_desires_keys = client_desires_keys
    scheduler.stream_handlers["client-desires-keys"] = client_desires_keys


def _bytes_worth(seconds: float) -> float:
    return (seconds / _GAIN - _LEAST_TO_WRITE) * NODE_RATE


def _inherited(costs: list[tuple[float, int]]) -> float:
    """To make it again takes all of any one input. Otherwise its siblings share their cost."""
    shares = sum(seconds / dependents for seconds, dependents in costs)
    return max(shares, max(costs)[0]) if costs else 0


def _will_last(ts: TaskState) -> bool:
    """A result of a sweep that is still under way, which a client or one last task waits for."""
    states = ts.group.states
    if not (states["processing"] or states["queued"] or states["no-worker"]):
        return False
    waiter = next(iter(ts.waiters or ()), None)
    return bool(ts.who_wants) or bool(waiter and len(waiter.waiting_on or ()) > _MANY_INPUTS)
