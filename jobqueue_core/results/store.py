"""The owner's account of the store: which result is where, and how much room is left."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import itertools
import math
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from dask.typing import Key
from dask.utils import format_bytes

from jobqueue_core.host.executor import SerialExecutor
from jobqueue_core.host.folder import is_gone, make_private_folder, remove_tree
from jobqueue_core.results.in_workers.records import Files, why_of
from jobqueue_core.results.in_workers.writing import FAILED, WRITTEN, Outcome

_Value = TypeVar("_Value")

# Of the room that the file system would have without us.
_SHARE_OF_DISK = 0.5
_INSURANCE_IN_HOME = 2 * 2**30
# A worker adds small results to one file until it has this size.
_SHARED_FILE_BYTES = 2**22
# Seconds between two looks at the free space, and after which the disk is said to keep us waiting.
_BETWEEN_LOOKS, _SLOW_DISK = 10, 40
# Seconds between two looks for files that a worker wrote after they had been given up.
_BETWEEN_SWEEPS = 60
# Seconds for which a disk is not tried after an error, or once it was full, and a quota is kept to.
_FAILING_FOR, _FULL_FOR, _QUOTA_LASTS = 20, 600, 6 * 3600


class Place(NamedTuple):
    """Where a record is."""

    name: str
    offset: int
    size: int


@dataclass
class _File:
    """It is removed when nothing uses it: no result, no write and no shuffle."""

    size: int = 0
    uses: int = 1


@dataclass(frozen=True, eq=False)
class Write:
    """One request to a worker, from `Store.begin` to `Store.finish`."""

    writer: str
    keys: Sequence[Key]
    reserved: int
    terms: dict[str, Any]
    """The keywords of ``write_results``."""


class Store:
    """Its own work on the disk is done off the event loop."""

    def __init__(
        self,
        folder: Path,
        limit: int | None,
        warn: Callable[[str], None],
        secret: bytes | None = None,
    ) -> None:
        """With a ``secret``, the folder outlasts this process, and may hold results already."""
        self.folder, self._users_limit, self._warn = folder, limit, warn
        self.files = Files(str(folder), secret or secrets.token_bytes(32))
        self._is_lasting = secret is not None
        self.listeners: list[Callable[[Key], None]] = []
        """Each hears of a result whose place has changed."""
        self.unremoved: list[str] | None = None
        """If set, files that are no longer used are listed here, for `remove` at a better time."""
        self.used = 0
        self.place_of: dict[Key, Place] = {}
        self._files: dict[str, _File] = {}
        self._arriving: dict[Key, Write] = {}
        self._shared_file_of: dict[str, str] = {}
        """By writer, while it is not writing."""
        self._first_name = secrets.randbits(48)  # Apart from an earlier owner's.
        self._names = itertools.count(self._first_name)
        self._open_prefixes: set[str] = set()
        self._listings: list[set[str]] = []
        self._sweep_at = time.monotonic() + _BETWEEN_SWEEPS
        self._disk = SerialExecutor("jobqueue store")
        self._reader = SerialExecutor("jobqueue store reads")
        """Apart, so that no read waits behind thousands of deletions."""
        self._disk_limit, self._look_at = math.inf, -math.inf
        self._failure, self._failure_ends = "", -math.inf
        self._quota, self._quota_hit_at = math.inf, -math.inf
        self._said: set[str] = set()

    def close(self) -> None:
        if not self._is_lasting:
            self._disk.submit(remove_tree, self.folder)  # A late write may have made it again.
        self._disk.close()
        self._reader.close()

    # Room

    def room(self, *, for_insurance: bool = False) -> float:
        limit = self._disk_limit if self._users_limit is None else self._users_limit
        if for_insurance:
            if self._users_limit is None and self.folder.is_relative_to(Path.home()):
                limit = min(limit, _INSURANCE_IN_HOME)
            if time.monotonic() - self._quota_hit_at < _QUOTA_LASTS:
                limit = min(limit, self._quota)
        return limit - self.used

    @property
    def lack_of_room(self) -> str:
        if self._users_limit is not None:
            return f"park_limit={format_bytes(self._users_limit)} has no room for them"
        return f"they would take more than half of the free space in {self.folder.parent}"

    @property
    def lack_of_insurance(self) -> str:
        if self.room(for_insurance=True) >= self.room():
            return self.lack_of_room
        place = self.folder.parent
        return f"they would take too much of your home or quota in {place}. Set park_directory="

    @property
    def failure(self) -> str:
        """Why the disk is thought to take nothing just now. Empty if it is not."""
        return self._failure if time.monotonic() < self._failure_ends else ""

    def review(self) -> None:
        if time.monotonic() >= self._look_at:
            self._look_at = math.inf
            self._disk.submit(self._look)
        while self._listings:
            self._sweep(self._listings.pop())

    def _sweep(self, listed: set[str]) -> None:
        """An earlier owner's files are left to the campaign, which may yet adopt them."""
        ours = range(self._first_name, next(self._names))
        for name in listed - self._files.keys():
            found = re.fullmatch(r"([rs](\d+))(-\d+)?", name, re.ASCII)
            if found and int(found[2]) in ours and found[1] not in self._open_prefixes:
                self.remove_if_unused(name)

    def write_failed(self, code: int, words: str) -> None:
        is_full = code in (errno.ENOSPC, errno.EDQUOT)
        self._failure = f"{self.folder} cannot take them: {words}"
        self._failure_ends = time.monotonic() + (_FULL_FOR if is_full else _FAILING_FOR)
        if is_full:  # The user's other programs need some room too.
            self._quota, self._quota_hit_at = self.used / 2, time.monotonic()

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._warn(message)

    def _look(self) -> None:
        with contextlib.suppress(OSError):
            free = shutil.disk_usage(self.folder.parent).free
            self._disk_limit = _SHARE_OF_DISK * (free + self.used)
            if time.monotonic() >= self._sweep_at:
                self._sweep_at = time.monotonic() + _BETWEEN_SWEEPS
                self._listings.append({path.name for path in self.folder.iterdir()})
        self._look_at = time.monotonic() + _BETWEEN_LOOKS

    # Results

    def is_arriving(self, key: Key) -> bool:
        return key in self._arriving

    def begin(self, writer: str, keys: Sequence[Key], estimate: int, room: float) -> Write:
        shared = self._shared_file_of.pop(writer, "")
        if shared in self._files and self._files[shared].size < _SHARED_FILE_BYTES:
            self._files[shared].uses += 1
        else:
            shared = self.new_file()
        terms = {"shared": shared, "offset": self._files[shared].size, "room": room}
        write = Write(writer, keys, estimate, terms | {"prefix": f"r{next(self._names)}"})
        self._open_prefixes.add(write.terms["prefix"])
        self._arriving |= dict.fromkeys(keys, write)
        self.used += estimate
        return write

    def finish(self, write: Write, outcomes: Iterable[tuple[Key, Outcome]] | None) -> list[Key]:
        """Returns the keys that are now stored. None stands for a worker that did not answer."""
        self.used -= write.reserved
        self._open_prefixes.discard(write.terms["prefix"])
        shared, stored, is_sound = write.terms["shared"], [], outcomes is not None
        for key, (code, *details) in outcomes or ():
            if code == FAILED:
                is_sound = False
                self.write_failed(*details)
            elif code == WRITTEN:
                place = Place(*details)
                file = self._files.setdefault(place.name, _File(uses=0))
                file.size, file.uses = file.size + place.size, file.uses + 1
                self.used += place.size
                # Meanwhile, it may have been released, and even have got another value.
                if self._arriving.get(key) is write:
                    self.place_of[key] = place
                    stored.append(key)
                    self._tell(key)
                else:
                    self.release(place.name)
        for index, key in enumerate(write.keys):
            if self._arriving.get(key) is write:
                del self._arriving[key]
            if not is_sound and (name := f"{write.terms['prefix']}-{index}") not in self._files:
                self.remove_if_unused(name)
        if is_sound:
            self._shared_file_of[write.writer] = shared
        self.release(shared)
        return stored

    def drop(self, key: Key) -> None:
        self._arriving.pop(key, None)
        if place := self.place_of.pop(key, None):
            self.release(place.name)
        self._tell(key)

    def adopt(self, key: Key, place: Place) -> None:
        """One that an earlier owner has stored."""
        self.place_of[key] = place
        self.adopt_file(place.name, place.offset + place.size)

    def _tell(self, key: Key) -> None:
        for listener in self.listeners:
            listener(key)

    def writer_left(self, writer: str) -> None:
        self._shared_file_of.pop(writer, None)

    # Files

    def new_file(self, size: int = 0) -> str:
        """A name that is in use until it is given to `release`."""
        name = f"s{next(self._names)}"
        self._files[name] = _File(size)
        self.used += size
        return name

    def adopt_file(self, name: str, size: int) -> None:
        file = self._files.setdefault(name, _File(uses=0))
        self.used += max(0, size - file.size)
        file.size, file.uses = max(file.size, size), file.uses + 1

    @property
    def names(self) -> set[str]:
        return set(self._files)

    def size_of(self, name: str) -> int:
        return self._files[name].size

    def release(self, name: str) -> None:
        file = self._files[name]
        file.uses -= 1
        if not file.uses:
            self.used -= self._files.pop(name).size
            self.remove_if_unused(name)

    def remove_if_unused(self, name: str) -> None:
        if name not in self._files and self.unremoved is not None:
            self.unremoved.append(name)
        elif name not in self._files:
            self.remove([name])

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._disk.submit((self.folder / Path(name).name).unlink)

    async def on_disk(self, work: Callable[..., _Value], *arguments: Any) -> _Value:
        with self.telling_if_slow():
            return await self._reader.run(work, *arguments)

    def telling_if_slow(
        self, more_seconds: float = 0, is_the_disk: Callable[[], bool] = lambda: True
    ) -> contextlib.ExitStack:
        def tell() -> None:
            if is_the_disk():
                words = "whose file system does not answer"
                self.say_once(f"Parked results wait for {self.folder}, {words}.")

        stack = contextlib.ExitStack()
        stack.callback(
            asyncio.get_running_loop().call_later(_SLOW_DISK + more_seconds, tell).cancel
        )
        return stack

    # For nodes that do not see the folder

    async def write_piece(self, name: str, offset: int, data: bytes) -> dict[str, Any]:
        return await self._for_node(self._write_piece, name, offset, data)

    async def read_piece(self, name: str, offset: int, size: int) -> dict[str, Any]:
        return await self._for_node(self.files.read, name, offset, size)

    async def _for_node(self, work: Callable[..., Any], name: str, *more: Any) -> dict[str, Any]:
        try:
            return {"value": await self.on_disk(work, Path(name).name, *more)}
        except OSError as error:
            return {"error": why_of(error)}

    def _write_piece(self, name: str, offset: int, data: bytes) -> None:
        if is_gone(self.folder):  # Sites purge their scratch.
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            make_private_folder(self.folder)
        self.files.write(name, offset, [data])
