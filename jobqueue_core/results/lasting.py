"""What it takes for stored results to outlast their Dask scheduler, and to serve the next."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.results.insurance import Insurance
from jobqueue_core.results.parking import Parking
from jobqueue_core.results.shuffles import Shuffles
from jobqueue_core.results.store import Place, Store
from jobqueue_core.results.tokens import is_token

_LEAST_TO_PARK, _BETWEEN_TRIES = 30, 0.1


class StoreKeys(NamedTuple):
    """All that a new owner needs to read a store."""

    folder: Path
    secret: bytes


class Lasting:
    """A result is described by plain values: its file, offset, size, and Dask's size and type."""

    def __init__(
        self,
        scheduler: Scheduler,
        store: Store,
        parking: Parking,
        insurance: Insurance | None,
        shuffles: Shuffles | None,
    ) -> None:
        self._scheduler, self._store = scheduler, store
        self._parking, self._insurance, self._shuffles = parking, insurance, shuffles

    @property
    def can_adopt(self) -> bool:
        return self._parking.stand_in is not None

    @property
    def bytes_used(self) -> int:
        return self._store.used

    def seconds_to_park(self) -> float:
        return self._parking.seconds_needed()

    async def park_all(self) -> None:
        """What the workers hold now, unless that takes too long."""

        async def park(ws: WorkerState) -> None:
            # One that is being written as insurance is waited for.
            while await self._parking.park(ws.address, [t for t in ws.has_what if not t.actor]):
                await asyncio.sleep(_BETWEEN_TRIES)

        parking = asyncio.gather(*map(park, list(self._scheduler.workers.values())))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(parking, max(_LEAST_TO_PARK, 2 * self.seconds_to_park()))

    def follow(self, listener: Callable[[Key], None]) -> None:
        """It hears of each change. From now on, a file stays until it is given to `remove`."""
        self._store.listeners.append(listener)
        self._store.unremoved = []

    def files_in_use(self) -> set[str]:
        return self._store.names

    def take_unused(self) -> list[str]:
        names, self._store.unremoved = self._store.unremoved or [], []
        return names

    def remove(self, names: Collection[str]) -> None:
        self._store.remove(names)

    def is_being_stored(self, ts: TaskState) -> bool:
        return bool(self._insurance and self._insurance.is_writing(ts))

    def describe(self, ts: TaskState) -> list[Any] | None:
        """None if it is not stored, or means nothing without this owner's workers."""
        place = self._store.place_of.get(ts.key)
        if place is None or (is_token(ts) and ts.type == "int"):  # As Dask's own shuffles give.
            return None
        return [*place, ts.get_nbytes(), ts.type]

    def refusals(self) -> dict[Key, str]:
        """The results that cannot be stored, and why."""
        return self._parking.refused

    def shuffle_files(self) -> dict[Key, dict[str, int]]:
        """For each barrier of a shuffle that runs through files, the size of each."""
        files = self._shuffles.files_by_barrier() if self._shuffles else {}
        return {key: {n: self._store.size_of(n) for n in names} for key, names in files.items()}

    def adopt(self, ts: TaskState, description: Sequence[Any]) -> None:
        """For a task that has just been made, and that nothing waits for yet."""
        name, offset, size, nbytes, kind = description
        assert self._parking.stand_in
        self._store.adopt(ts.key, Place(name, offset, size))
        ts.state, ts.type = "memory", kind
        ts.set_nbytes(nbytes)
        self._scheduler.add_replica(ts, self._parking.stand_in)
        self._parking.count_as_parked(ts)

    def adopt_shuffle(self, barrier: TaskState, sizes: dict[str, int]) -> None:
        if self._shuffles:
            self._shuffles.adopt(barrier, sizes)
