"""Keeps a value that cannot be made again, such as a scattered one, until its products are parked.

Dask forgets such a value once its last dependent has run. If that result were then lost, all that
rests on it would fail. So a client of ours takes the value over, and only its file is kept.

A costly input of a task that has failed is kept in the same way until it is written, so that a
dataset can be retried from there.
"""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState

from jobqueue_core.dask_features import Feature
from jobqueue_core.results.in_workers.scattering import UNUSED
from jobqueue_core.results.insurance import Insurance, is_only_a_step
from jobqueue_core.results.parking import Parking, cannot_be_made_again, free_on_worker
from jobqueue_core.results.store import Store
from jobqueue_core.results.tokens import is_token
from jobqueue_core.tasks import stimulus, walk

KEEPING_SOURCES = Feature(
    "what was made from scattered data may be lost with its job",
    {"scheduler:_transition": "Patched, to take a value over as Dask would release it."},
)

_KEEPER = "jobqueue-sources"
# Seconds between two looks at one, and for one round, and released tasks to follow.
_BETWEEN_LOOKS, _LONGEST_REVIEW, _MOST_STEPS = 1, 0.005, 5000
# With more failed tasks after it, an input is written without a look at who wants them.
_MOST_FAILURES = 100


class Sources:
    """Takes such values over as Dask would release them."""

    def __init__(
        self, scheduler: Any, store: Store, parking: Parking, insurance: Insurance
    ) -> None:
        self._scheduler, self._store = scheduler, store
        self._parking, self._insurance = parking, insurance
        self._kept: OrderedDict[TaskState, float] = OrderedDict()
        """With the time of the next look."""
        self._letting_go: set[TaskState] = set()
        scheduler.client_desires_keys([], _KEEPER)
        usual = scheduler._transition

        def transition(key: Key, finish: str, stimulus_id: str, **details: Any) -> Any:
            if finish == "released" and self._keeps(scheduler.tasks.get(key), stimulus_id):
                return {}, {}, {}
            return usual(key, finish, stimulus_id, **details)

        scheduler._transition = transition

    def review(self) -> None:
        now, kept, unneeded = time.monotonic(), self._kept, []
        while (
            kept and next(iter(kept.values())) <= now and time.monotonic() < now + _LONGEST_REVIEW
        ):
            ts, _ = kept.popitem(last=False)
            is_only_ours = ts.state == "memory" and self.holds_alone(ts)
            if is_only_ours and self._can_be_parked(ts) and self._must_stay(ts):
                kept[ts] = now + _BETWEEN_LOOKS
                self._free_memory(ts)
            elif ts.state != "forgotten":
                unneeded.append(ts)
        self.let_go(unneeded)

    def holds_alone(self, ts: TaskState) -> bool:
        """Whether no other client wants it."""
        return [each.client_key for each in ts.who_wants or ()] == [_KEEPER]

    def let_go(self, values: Iterable[TaskState], *, even_if_awaited: bool = False) -> None:
        self._letting_go, cause = set(values), UNUSED + stimulus()
        if keys := [ts.key for ts in self._letting_go]:
            self._scheduler.client_releases_keys(keys, _KEEPER, cause)
        for ts in self._letting_go:
            self._kept.pop(ts, None)
            if even_if_awaited and ts.state == "memory":
                self._scheduler.transitions({ts.key: "forgotten"}, cause)
        self._letting_go = set()

    def _keeps(self, ts: TaskState | None, cause: str) -> bool:
        if not (ts and ts.who_has and ts.dependents):
            return False
        if not (cannot_be_made_again(ts) or self._is_unwritten_input_of_a_failure(ts)):
            return False
        is_consumed = not (ts.waiters or ts.who_wants or ts.actor or ts in self._letting_go)
        if not is_consumed or cause.startswith("client-restart") or not self._can_be_parked(ts):
            return False
        self._scheduler.client_desires_keys([ts.key], _KEEPER)
        self._kept[ts] = time.monotonic()
        self._kept.move_to_end(ts, last=False)  # Soon, since it still takes a worker's memory.
        return True

    def _is_unwritten_input_of_a_failure(self, ts: TaskState) -> bool:
        return self._insurance.is_due(ts) and bool(_failed_dependents(ts))

    def _must_stay(self, ts: TaskState) -> bool:
        if cannot_be_made_again(ts):
            return self._is_needed(ts)
        if self._parking.has(ts):
            return False
        failed = walk(_failed_dependents(ts), _failed_dependents)
        if all(is_only_a_step(each) and n < _MOST_FAILURES for n, each in enumerate(failed)):
            return False
        self._insurance.insist(ts.key)
        return True

    def _can_be_parked(self, ts: TaskState) -> bool:
        parking, store = self._parking, self._store
        is_refused = store.failure or ts.key in parking.refused
        return parking.has_or_will(ts) or (not is_refused and ts.get_nbytes() <= store.room())

    def _is_needed(self, source: TaskState) -> bool:
        """Only a result in memory counts as safe: Dask forgets the released ones with it."""
        ahead, seen, is_needed = list(source.dependents), set(), False
        steps = 0
        while ahead:
            if (ts := ahead.pop()) in seen:
                continue
            seen.add(ts)
            is_soon_released = self.holds_alone(ts) and not cannot_be_made_again(ts)
            if (is_only_a_step(ts) or is_soon_released) and (steps := steps + 1) < _MOST_STEPS:
                ahead += ts.dependents
            elif ts.state != "memory" or is_token(ts):
                return True
            elif not (ts.actor or self._parking.has(ts)):
                self._insurance.insist(ts.key)
                is_needed = True
        return is_needed

    def _free_memory(self, ts: TaskState) -> None:
        if self._parking.has(ts) and not ts.waiters:
            for ws in (ts.who_has or set()) - {self._parking.stand_in}:
                self._scheduler.remove_replica(ts, ws)
                free_on_worker(self._scheduler, ws, ts.key)


def _failed_dependents(ts: TaskState) -> list[TaskState]:
    return [each for each in ts.dependents if each.state == "erred"]
