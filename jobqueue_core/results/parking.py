"""Keeps results on disk while no worker holds them, and serves them as a worker would.

To *park* a result is to copy it into a file. When the last worker that holds it goes, for whatever
reason, a stand-in takes its place among the result's holders, so that Dask neither computes it
again nor fails it. When a worker has fetched it, the stand-in steps back. The file stays until Dask
releases the result, so it is written once, however many jobs come and go.

The stand-in is never among the Dask scheduler's workers: nothing counts it, shows it, or sends it a
task, a plugin or a shuffle. Its address is the Dask scheduler's own, which every node can reach.
"""

# Dask's connections have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from dask.typing import Key
from dask.utils import format_bytes
from distributed import Scheduler, SchedulerPlugin
from distributed.comm.core import Comm, CommClosedError
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.dask_features import Feature
from jobqueue_core.results.losses import Losses
from jobqueue_core.results.park_store import (
    SHARED_FILE_BYTES,
    SHARED_FILE_KEYS,
    NoRoomError,
    ParkStore,
)
from jobqueue_core.results.parked_file import ParkedFile
from jobqueue_core.tasks import stimulus

PARKING = Feature(
    "results are lost when no other job can take them",
    {
        "scheduler:add_replica": "Patched, so that a worker takes a result over from the disk.",
        "scheduler:remove_replica": "Patched, so that the disk takes it over from the last worker.",
        "scheduler:update_data": "Patched, since scattering can give a key a new value.",
        "scheduler:handlers.update_data": "The same.",
        "scheduler:handlers.gather": "Patched, to give parked results to clients.",
        "scheduler:rpc.reuse": "Lends a connection to a worker.",
        "scheduler:transitions": "Releases a result whose file is damaged.",
        "distributed.worker:Worker.get_data": "Its reply is what a file holds.",
        "distributed.comm.tcp:_add_frames_header": "Writes the format that wire.py reads.",
        "distributed.protocol.utils:unpack_frames": "Splits a file into its frames.",
        "distributed.protocol.core:loads": "Reads the frames, and leaves results serialized.",
    },
)

# Each takes a piece of memory here, or up to the 50 MB that a worker asks for at once.
_TRANSFERS_AT_ONCE = 3
# A low guess, for planning: a login node's network and file system are shared.
_BYTES_PER_SECOND = 50e6
# Seconds for which a disk that failed is taken to have no room.
_DISK_FAILURE_LASTS = 600
_PROTOCOLS = ("tcp", "tls")


class Parking(SchedulerPlugin):
    """Parks the results of all pools."""

    def __init__(
        self,
        scheduler: Scheduler,
        address: str,
        store: ParkStore,
        losses: Losses,
        *,
        is_possible: bool,
    ) -> None:
        """``address`` is the one at which workers reach the Dask scheduler."""
        self._scheduler, self._address = scheduler, address
        self._store, self._losses = store, losses
        self._off = ""
        if not store.limit:
            self._off = "park_limit=0 turns parking off"
        elif address.partition("://")[0] not in _PROTOCOLS:
            self._off = "parking needs the protocol tcp or tls"
        elif not is_possible:
            self._off = "this version of Dask does not allow parking"
        self._stand_in: WorkerState | None = None
        self._transfers = asyncio.Semaphore(_TRANSFERS_AT_ONCE)
        self._arriving: dict[Key, object] = {}
        """For each key that is being copied, a token of that copy."""
        self._nbytes: dict[Key, int] = {}
        self._parked_nbytes = 0
        """By Dask's count, as `WorkerState.nbytes` is."""
        self._refused: dict[Key, str] = {}
        self._one_by_one: set[Key] = set()
        self._disk_failure, self._disk_failed_at = "", -math.inf

    # What the rest of the core asks

    def has(self, ts: TaskState) -> bool:
        return ts.key in self._store.file_of

    def obstacle(self) -> str:
        """Why not all that the workers hold could be parked now. Empty if it could."""
        if self._off:
            return self._off
        if time.monotonic() - self._disk_failed_at < _DISK_FAILURE_LASTS:
            return self._disk_failure
        if self._store.used + self.unparked_bytes() > self._store.limit:
            return f"park_limit={format_bytes(self._store.limit)} has no room for them"
        return next(iter(self._refused.values()), "")

    def unparked_bytes(self) -> int:
        on_workers = sum(ws.nbytes for ws in self._scheduler.workers.values())
        only_on_disk = self._stand_in.nbytes if self._stand_in else 0
        return max(0, on_workers - (self._parked_nbytes - only_on_disk))

    def seconds_needed(self) -> float:
        return self.unparked_bytes() / _BYTES_PER_SECOND

    async def park(self, address: str, results: Collection[TaskState]) -> bool:
        """Copy what fits from this worker. Returns whether another attempt could park more."""
        if self._off:
            return False
        self._install()
        again = False
        # What cannot be computed again goes first, and then as many as possible.
        results = sorted(results, key=lambda ts: (ts.run_spec is not None, ts.get_nbytes()))
        for batch in self._batches(results):
            async with self._transfers:
                if keys := self._still_to_park(batch):
                    try:
                        again |= await self._copy(address, keys)
                    except CommClosedError:
                        return True
                    except OSError as error:
                        self._disk_failure = (
                            f"{self._store.folder} cannot take them: {error.strerror or error}"
                        )
                        self._disk_failed_at = time.monotonic()
                        return False
        return again

    # Copying

    def _batches(self, results: Sequence[TaskState]) -> Iterator[list[TaskState]]:
        batch: list[TaskState] = []
        size = 0
        for ts in results:
            nbytes = SHARED_FILE_BYTES if ts.key in self._one_by_one else ts.get_nbytes()
            if batch and (size + nbytes > SHARED_FILE_BYTES or len(batch) >= SHARED_FILE_KEYS):
                yield batch
                batch, size = [], 0
            batch.append(ts)
            size += max(1, nbytes)
        yield batch

    def _still_to_park(self, batch: Sequence[TaskState]) -> list[Key]:
        room, keys = self._store.limit - self._store.used, []
        for ts in batch:
            taken = self.has(ts) or ts.key in self._arriving or ts.key in self._refused
            if ts.state == "memory" and not taken and ts.get_nbytes() <= room:
                room -= ts.get_nbytes()
                keys.append(ts.key)
        return keys

    async def _copy(self, address: str, keys: list[Key]) -> bool:
        token = object()
        self._arriving |= dict.fromkeys(keys, token)
        try:
            file, sound = await self._receive(address, keys)
        except NoRoomError as error:  # They are larger than Dask thinks.
            file, sound, why = None, set(), str(error)
        else:
            why = "some of them cannot be pickled"
        finally:
            # Meanwhile, a key may have been released, and even have got another value.
            keys = [key for key in keys if self._arriving.get(key) is token]
            for key in keys:
                del self._arriving[key]
        kept = [key for key in keys if sound and key in sound]
        if file:
            self._store.keep(file, kept)
        for key in kept:
            self._nbytes[key] = self._scheduler.tasks[key].get_nbytes()
            self._parked_nbytes += self._nbytes[key]
        if sound is None:
            return True
        left = [key for key in keys if key not in sound]
        if len(keys) > 1:  # One of them may have spoiled it for the rest.
            self._one_by_one.update(left)
            return bool(left)
        self._refused |= dict.fromkeys(left, why)
        return False

    async def _receive(self, address: str, keys: list[Key]) -> tuple[ParkedFile, set[Key] | None]:
        try:
            comm = await self._scheduler.rpc.connect(address)
        except OSError as error:
            raise CommClosedError(str(error)) from error
        try:
            return await self._store.receive(comm, keys)
        except BaseException:
            comm.abort()
            raise
        finally:
            self._scheduler.rpc.reuse(address, comm)

    # Following the Dask scheduler

    def _install(self) -> None:
        """Only now, so that a cluster which parks nothing runs on an unchanged Dask."""
        if self._stand_in:
            return
        scheduler: Any = self._scheduler
        self._stand_in = stand_in = WorkerState(
            address=self._address,
            status=Status.paused,
            pid=0,
            name="parked on disk",
            memory_limit=0,
            local_directory=str(self._store.folder),
            nanny=None,
            server_id=stimulus(),
            scheduler=scheduler,
        )
        add, remove, update = scheduler.add_replica, scheduler.remove_replica, scheduler.update_data

        def add_replica(ts: TaskState, ws: WorkerState) -> None:
            add(ts, ws)
            if stand_in in (ts.who_has or ()):
                remove(ts, stand_in)

        def remove_replica(ts: TaskState, ws: WorkerState) -> None:
            if self.has(ts) and ts.who_has == {ws}:
                add(ts, stand_in)
            remove(ts, ws)

        def update_data(**scattered: Any) -> None:
            update(**scattered)
            for key in scattered["who_has"]:  # Under a name that is in use, it may be a new value.
                self._forget(key)

        scheduler.add_replica, scheduler.remove_replica = add_replica, remove_replica
        scheduler.update_data = scheduler.handlers["update_data"] = update_data
        self._gather_from_workers = scheduler.handlers["gather"]
        scheduler.handlers |= {"gather": self._gather, "get_data": self._get_data}
        scheduler.add_plugin(self, name="jobqueue-parking")

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if start == "memory" and finish != "memory":
            self._forget(key)

    def _forget(self, key: Key) -> None:
        self._arriving.pop(key, None)
        self._refused.pop(key, None)
        self._one_by_one.discard(key)
        if key in self._store.file_of:
            self._parked_nbytes -= self._nbytes.pop(key)
            self._store.drop(key)

    # Serving

    async def _get_data(self, comm: Comm, keys: Collection[Key], who: str | None = None) -> Status:
        """A key that is left out of the reply is looked for again, wherever it is by then."""
        file = self._store.file_of.get(next(iter(keys))) if len(keys) == 1 else None
        async with self._transfers:
            if file and self._store.holds_one(file):
                try:
                    await self._store.send(file, comm)
                except OSError as error:
                    comm.abort()
                    is_of_file = not isinstance(error, CommClosedError)
                    if is_of_file and await self._store.is_lost(file, error):
                        self._give_up(file, error)
                    return Status.dont_reply
            else:
                await comm.write({"status": "OK", "data": await self._read(keys)})
            await comm.read()  # Its thanks.
        return Status.dont_reply

    async def _gather(self, keys: Collection[Key], serializers: list[str] | None = None) -> Any:
        """For clients. Behind NAT or a tunnel, this host could not reach the stand-in's address."""
        assert self._stand_in
        tasks, only_on_disk = self._scheduler.tasks, self._stand_in.has_what
        parked = await self._read([key for key in keys if tasks.get(key) in only_on_disk])
        others = [key for key in keys if key not in parked]
        reply = await self._gather_from_workers(keys=others, serializers=serializers)
        if reply["status"] == "OK":
            reply["data"] |= parked
        return reply

    async def _read(self, keys: Collection[Key]) -> dict[Key, Any]:
        wanted: dict[ParkedFile, list[Key]] = {}
        for key in keys:
            if file := self._store.file_of.get(key):
                wanted.setdefault(file, []).append(key)
        found: dict[Key, Any] = {}
        for file, its_keys in wanted.items():
            if results := await self._results_in(file):
                found |= {key: results[key] for key in its_keys}
        return found

    async def _results_in(self, file: ParkedFile) -> dict[Key, Any]:
        while True:
            try:
                return await self._store.read(file)
            except OSError as error:
                if await self._store.is_lost(file, error):
                    self._give_up(file, error)
                    return {}

    def _give_up(self, file: ParkedFile, error: OSError) -> None:
        assert self._stand_in
        keys = list(self._store.keys_in.get(file, ()))  # None, if all were released meanwhile.
        tasks = [self._scheduler.tasks[key] for key in keys]
        lost = [ts for ts in tasks if ts in self._stand_in.has_what]
        for key in keys:
            self._forget(key)
        cause = error.strerror or "it has been damaged"
        self._losses.add(
            lost,
            f"their file in {self._store.folder} cannot be read: {cause}. Set park_directory= to "
            "a folder that nothing else cleans up.",
        )
        self._scheduler.transitions({ts.key: "released" for ts in lost}, stimulus())
