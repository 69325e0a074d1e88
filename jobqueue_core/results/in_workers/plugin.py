"""Lets a worker write and read the store: by itself if it sees the folder, or through the owner."""

import asyncio
import contextlib
import contextvars
import copy
import errno
import io
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import distributed
from distributed import WorkerPlugin

from jobqueue_core.results.in_workers.records import (
    Files,
    Patience,
    no_answer,
    patience,
    unpacked,
    why_of,
)
from jobqueue_core.results.in_workers.scattering import let_new_values_win
from jobqueue_core.results.in_workers.shuffling import FileShuffles
from jobqueue_core.results.in_workers.writing import write_results

ACTOR_CALLS = "jobqueue_actor_calls"
BEGINS_TO_READ = "jobqueue-begins-to-read"
_NOT_BEGUN = ("waiting", "ready", "constrained")
# The owner holds this much at a time, and encrypting it takes its event loop some milliseconds.
_PIECE_BYTES = 2**22
# Beside one for each task that may run a shuffle.
_THREADS = 4
_AT_FIRST_TRY = 10
_UNPICKLABLE = threading.Lock()
"""Stands for a value that cannot be had, which is to have the same outcome."""


class NodeFiles(Files):
    """The folder as a node reaches it."""

    def __init__(self, folder: str, secret: bytes, ask_owner: Callable[..., Any]) -> None:
        super().__init__(folder, secret)
        self._ask_owner = ask_owner

    def is_in_sight(self) -> bool:
        """A folder of that name on this node's own disk could only be another account's."""
        try:
            return os.stat(self.folder).st_uid == os.getuid() and os.access(self.folder, os.W_OK)
        except OSError:
            return False

    def write(self, name: str, offset: int, parts: Iterable[bytes | memoryview]) -> None:
        if self.is_in_sight():
            super().write(name, offset, parts)
            return
        piece = bytearray()
        for part in parts:
            for start in range(0, len(part), _PIECE_BYTES):
                piece += part[start : start + _PIECE_BYTES]
                if len(piece) >= _PIECE_BYTES:
                    self._through_owner("jobqueue_write", name, offset, data=bytes(piece))
                    offset, piece = offset + len(piece), bytearray()
        self._through_owner("jobqueue_write", name, offset, data=bytes(piece))

    def read(self, name: str, offset: int, size: int) -> bytearray:
        try:
            return super().read(name, offset, size)
        except OSError:  # Also where this node's view of the folder is only out of date.
            data = bytearray()
        for start in range(0, size, _PIECE_BYTES):
            piece = min(_PIECE_BYTES, size - start)
            data += self._through_owner("jobqueue_read", name, offset + start, size=piece)
        return data

    def _through_owner(self, operation: str, name: str, offset: int, **more: Any) -> Any:
        reply = self._ask_owner(operation, name=name, offset=offset, **more)
        if "error" in reply:
            raise OSError(*reply["error"])
        return reply["value"]


class StorePlugin(WorkerPlugin):
    """Writes results when the owner asks, and reads those that only the store holds."""

    settings: ClassVar[dict[str, Any]]

    def setup(self, worker: Any) -> None:
        self._worker, self._loop = worker, asyncio.get_running_loop()
        self._files = NodeFiles(self.settings["folder"], self.settings["secret"], self._ask_owner)
        self._threads = ThreadPoolExecutor(_THREADS + worker.state.nthreads, "jobqueue store")
        worker.handlers["jobqueue_park"] = self._park
        module: Any = distributed.worker
        self._get_from_worker, module.get_data_from_worker = module.get_data_from_worker, self._get
        if self.settings["shuffles"] and "shuffle" in worker.plugins:
            FileShuffles(worker.plugins["shuffle"], self._files, self._ask_owner, self._on_disk)
        if self.settings["keeps_sources"]:
            let_new_values_win(worker)
        self._patience, self._actor_calls = Patience(), 0
        worker.metrics[ACTOR_CALLS] = lambda worker: self._actor_calls
        for name in ("actor_execute", "actor_attribute"):
            worker.handlers[name] = self._counting(worker.handlers[name])

    def teardown(self, worker: Any) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def transition(self, key: Any, start: str, finish: str, **details: Any) -> None:
        if finish == "executing":
            for ts in filter(_is_iterator, self._worker.state.tasks[key].dependencies):
                self._worker.log_event(BEGINS_TO_READ, {"key": ts.key})

    async def _park(
        self, wanted: Sequence[tuple[Any, float]], unique: Sequence[Any], **terms: Any
    ) -> dict[str, Any]:
        """An iterator that is being read is left out, unless it is ``unique``: not to be remade."""
        data, tasks = self._worker.data, self._worker.state.tasks
        found = {key: _value_of(data, key) for key, _ in wanted if key in data}
        iterators = [key for key in found if key in tasks and _is_iterator(tasks[key])]
        for key in (key for key in iterators if key not in unique):
            # A copy, since a task may begin to read it while it is being written.
            found[key] = await self._in_thread(_copy_of, found[key])
            if key not in tasks or any(ts.state not in _NOT_BEGUN for ts in tasks[key].dependents):
                del found[key]
        held = [(key, worth) for key, worth in wanted if key in found]
        values = [(found[key], worth) for key, worth in held]
        outcomes, is_direct = await self._in_thread(
            lambda: (write_results(self._files, values, **terms), self._files.is_in_sight())
        )
        return {
            "outcomes": [(key, each) for (key, _), each in zip(held, outcomes, strict=True)],
            "is_direct": is_direct,
        }

    async def _get(self, rpc: Any, keys: Any, worker: str, **more: Any) -> Any:
        """In place of Dask's own way to fetch results. One that is left out is looked for again."""
        if rpc is not self._worker.rpc or worker != self.settings["address"]:
            return await self._get_from_worker(rpc, keys, worker, **more)
        owner = self._worker.scheduler
        places = await owner.jobqueue_locate(keys=list(keys))
        data: dict[Any, Any] = {}
        # All in one go, since each turn to a thread takes longer than a small read.
        found: dict[Any, Any] = {}
        reading = self._in_thread(self._read_each, places, found)
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            await asyncio.wait_for(reading, _AT_FIRST_TRY + sum(each[3] for each in places) / 1e6)
        for key, *place in places:
            try:
                data[key] = (
                    found[key]
                    if key in found
                    else await self._in_thread(_loaded, await self._read(*place))
                )
            except OSError as error:
                await owner.jobqueue_unreadable(key=key, place=place, why=why_of(error))
        return {"status": "OK", "data": data}

    def _read_each(self, places: Sequence[Sequence[Any]], found: dict[Any, Any]) -> None:
        for key, *place in places:
            found[key] = _loaded(self._files.read_result(*place))

    def _read(self, name: str, offset: int, size: int) -> Awaitable[memoryview]:
        return self._patience.read(
            lambda: self._in_thread(self._files.read_result, name, offset, size), size
        )

    def _on_disk(self, work: Callable[[], Any], size: int, *, again: bool) -> Any:
        """For a task's thread, which a file system that hangs must not keep for ever."""

        async def limited() -> Any:
            if again:
                return await self._patience.read(lambda: self._in_thread(work), size)
            try:
                return await asyncio.wait_for(self._in_thread(work), patience(size))
            except asyncio.TimeoutError:
                raise no_answer() from None

        return asyncio.run_coroutine_threadsafe(limited(), self._loop).result()

    def _in_thread(self, work: Callable[..., Any], *arguments: Any) -> Awaitable[Any]:
        context = contextvars.copy_context()
        return self._loop.run_in_executor(self._threads, context.run, work, *arguments)

    def _ask_owner(self, operation: str, **arguments: Any) -> Any:
        """From any thread but the event loop's."""
        asking = getattr(self._worker.scheduler, operation)(**arguments)
        return asyncio.run_coroutine_threadsafe(asking, self._loop).result()

    def _counting(self, handler: Callable[..., Any]) -> Callable[..., Any]:
        """The Dask scheduler sees no call of an actor, yet those show that it is in use."""

        def counted(**message: Any) -> Any:
            self._actor_calls += 1
            return handler(**message)

        return counted


def _is_iterator(ts: Any) -> bool:
    """A file in memory, such as a ``BytesIO``, is one only by its type."""
    kind = ts.type if isinstance(ts.type, type) else object
    return issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)


def _copy_of(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:
        return _UNPICKLABLE


def _value_of(data: Any, key: Any) -> Any:
    try:
        return data[key]
    except Exception:  # It was spilled, and cannot be loaded again.
        return _UNPICKLABLE


def _loaded(payload: memoryview) -> Any:
    try:
        return unpacked(payload)
    except Exception as error:  # Dask would leave every task that waits for this batch hanging.
        raise OSError(errno.EBADMSG, f"its value cannot be unpickled ({error!r:.200})") from None
