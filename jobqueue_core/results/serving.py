"""Answers workers and clients that want parked results, and gives up those that cannot be read."""

# Dask's connections have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import asyncio
import functools
from collections.abc import Collection, Sequence
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.comm.core import Comm
from distributed.core import Status

from jobqueue_core.results.in_workers.records import (
    FOLDER_IS_AWAY,
    Patience,
    is_final,
    unpacked,
    why_of,
)
from jobqueue_core.results.losses import Losses
from jobqueue_core.results.parking import Parking, cannot_be_made_again
from jobqueue_core.results.store import Place, Store
from jobqueue_core.tasks import stimulus

# Each holds its results in this process.
_CLIENTS_AT_ONCE = 3


class Serving:
    """Adds handlers to the Dask scheduler. It needs `PARKING`."""

    def __init__(
        self, scheduler: Scheduler, store: Store, parking: Parking, losses: Losses
    ) -> None:
        self._scheduler, self._store = scheduler, store
        self._parking, self._losses = parking, losses
        self._patience = Patience()
        self._clients = asyncio.Semaphore(_CLIENTS_AT_ONCE)
        self._gather_from_workers = scheduler.handlers["gather"]
        scheduler.handlers |= {
            "gather": self._gather,
            "get_data": self._get_data,
            "jobqueue_locate": self._locate,
            "jobqueue_unreadable": self._unreadable,
            "jobqueue_read": store.read_piece,
            "jobqueue_write": store.write_piece,
        }

    def _locate(self, keys: Collection[Key]) -> list[tuple[Any, ...]]:
        places = self._store.place_of
        return [(key, *places[key]) for key in keys if key in places]

    async def _get_data(self, comm: Comm, keys: Collection[Key], who: str | None = None) -> Status:
        """As a worker answers. A key that is left out is looked for again."""
        async with self._clients:
            await comm.write({"status": "OK", "data": await self._read(keys)})
            await comm.read()  # Its thanks.
        return Status.dont_reply

    async def _gather(self, keys: Collection[Key], serializers: list[str] | None = None) -> Any:
        """Behind NAT or a tunnel, this host could not reach the stand-in's address."""
        parked = await self._read([key for key in keys if self._is_only_on_disk(key)])
        others = [key for key in keys if key not in parked]
        reply = await self._gather_from_workers(keys=others, serializers=serializers)
        if reply["status"] == "OK":
            reply["data"] |= parked
        return reply

    async def _read(self, keys: Collection[Key]) -> dict[Key, Any]:
        """They stay serialized."""
        store, found = self._store, {}
        for key in keys:
            while key not in found and (place := store.place_of.get(key)):
                read = functools.partial(store.on_disk, store.files.read_result, *place)
                try:
                    found[key] = unpacked(
                        await self._patience.read(read, place.size), deserialize=False
                    )
                except OSError as error:
                    self._unreadable(key, place, why_of(error))
        return found

    def _unreadable(self, key: Key, place: Sequence[Any], why: tuple[int, str]) -> None:
        if self._store.place_of.get(key) != Place(*place):  # It has been released meanwhile.
            return
        ts, trouble = self._scheduler.tasks[key], f"{self._store.folder} cannot be read: {why[1]}"
        is_lost = self._is_only_on_disk(key)
        if (
            is_lost
            and cannot_be_made_again(ts)
            and why[0] != FOLDER_IS_AWAY
            and not is_final(OSError(*why))
        ):
            self._store.say_once(f"Still waiting for scattered data, whose file in {trouble}.")
            return
        self._parking.forget(key)
        if is_lost:
            self._losses.add([ts], f"their file in {trouble}.")
            # As Dask does when a worker dies. Released, scattered data would be queued as a task.
            self._scheduler.transitions(
                {key: "released" if ts.run_spec else "forgotten"}, stimulus()
            )

    def _is_only_on_disk(self, key: Key) -> bool:
        assert self._parking.stand_in
        return self._scheduler.tasks.get(key) in self._parking.stand_in.has_what
