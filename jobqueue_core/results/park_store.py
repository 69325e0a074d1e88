"""Copies results from workers into files, within a limit, and reads them back."""

# Dask's connections have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from dask.typing import Key
from dask.utils import format_bytes
from distributed.comm.core import Comm

from jobqueue_core.host.executor import SerialExecutor
from jobqueue_core.results import wire
from jobqueue_core.results.parked_file import ParkedFile, TornFileError

_Value = TypeVar("_Value")

# Results smaller than this share a file, since quotas also count files. A shared file is read
# whole for any one of them, and stays until the last is released.
SHARED_FILE_BYTES, SHARED_FILE_KEYS = 2**20, 1000
# Seconds after which the user is told that the disk keeps us waiting.
_SLOW_DISK = 30
_BETWEEN_READS = 1


class NoRoomError(Exception):
    """The results would take more than ``park_limit``."""


class ParkStore:
    """The files, by the keys that each holds. All work on them is done off the event loop."""

    def __init__(self, folder: Path, limit: int, warn: Callable[[str], None]) -> None:
        self.folder, self.limit, self._warn = folder, limit, warn
        self.used = 0
        self.file_of: dict[Key, ParkedFile] = {}
        self.keys_in: dict[ParkedFile, set[Key]] = {}
        self._alone: set[ParkedFile] = set()
        """Files whose reply holds one result and nothing else."""
        self._names = itertools.count(1)
        self._disk = SerialExecutor("jobqueue parking")
        self._warned_of_disk = False

    def close(self) -> None:
        self._disk.close()

    async def receive(self, comm: Comm, keys: Sequence[Key]) -> tuple[ParkedFile, set[Key] | None]:
        """Ask a worker for these results, and return their file with the keys that are sound in it.

        None stands for a worker that is busy. Pass the file to `keep`, whatever it holds.
        """
        await comm.write({"op": "get_data", "keys": list(keys), "reply": True})
        start, rest = await wire.read_start(comm)
        if self.used + len(start) + rest > self.limit:
            raise NoRoomError(f"park_limit={format_bytes(self.limit)} has no room for them")
        file = ParkedFile(self.folder / str(next(self._names)), len(start) + rest)
        self.used += file.size
        try:
            await self._on_disk(file.append, start)
            async for piece in wire.read_pieces(comm, rest):
                await self._on_disk(file.append, piece)
            if len(keys) == 1 and file.size > SHARED_FILE_BYTES:  # No refusal is that long.
                self._alone.add(file)
                await comm.write("OK")
                return file, set(keys)
            reply = await self._on_disk(lambda: wire.decode(file.read()))
            if reply["status"] == "OK":
                await comm.write("OK")
        except BaseException:
            self._remove(file)
            raise
        if reply["status"] == "busy":
            return file, None
        results = reply.get("data", {})
        return file, {key for key, value in results.items() if wire.is_sound(value.header)}

    def keep(self, file: ParkedFile, keys: Collection[Key]) -> None:
        if keys:
            self.keys_in[file] = set(keys)
            self.file_of |= dict.fromkeys(keys, file)
        else:
            self._remove(file)

    def drop(self, key: Key) -> None:
        file = self.file_of.pop(key)
        self.keys_in[file].remove(key)
        if not self.keys_in[file]:
            del self.keys_in[file]
            self._remove(file)

    def holds_one(self, file: ParkedFile) -> bool:
        return file in self._alone

    async def send(self, file: ParkedFile, comm: Comm) -> None:
        """Give a whole file as the reply to ``get_data``."""
        pieces = file.pieces(wire.PIECE_BYTES)
        try:
            while piece := await self._on_disk(next, pieces, b""):
                await wire.write_piece(comm, piece)
        finally:
            self._disk.submit(pieces.close)

    async def read(self, file: ParkedFile) -> dict[Key, Any]:
        """The results in a file, still serialized."""
        reply = await self._on_disk(lambda: wire.decode(file.read()))
        return dict(reply["data"])

    async def is_lost(self, file: ParkedFile, error: OSError) -> bool:
        """Whether this error of a read is final. If not, it returns when to ask again."""
        if file not in self.keys_in or isinstance(error, TornFileError | FileNotFoundError):
            return True
        if not self._warned_of_disk:
            self._warned_of_disk = True
            self._warn(f"Cannot read parked results in {self.folder}; retrying. {error.strerror}.")
        await asyncio.sleep(_BETWEEN_READS)
        return False

    def _remove(self, file: ParkedFile) -> None:
        self.used -= file.size
        self._alone.discard(file)
        self._disk.submit(file.remove)

    async def _on_disk(self, work: Callable[..., _Value], *arguments: Any) -> _Value:
        timer = asyncio.get_running_loop().call_later(_SLOW_DISK, self._warn_of_disk)
        try:
            return await self._disk.run(work, *arguments)
        finally:
            timer.cancel()

    def _warn_of_disk(self) -> None:
        if not self._warned_of_disk:
            self._warned_of_disk = True
            self._warn(f"Parked results wait for {self.folder}, whose file system does not answer.")
