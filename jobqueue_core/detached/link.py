"""A handle's end of the connection to the cluster's owner. `service.py` has the protocol."""

from __future__ import annotations

import asyncio
import contextlib
import io
import itertools
import logging
import pickle
import threading
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import cloudpickle
from distributed.comm.core import Comm, connect
from distributed.core import send_recv
from distributed.objects import SchedulerInfo
from distributed.security import Security
from distributed.utils import LoopRunner

from jobqueue_core import logs
from jobqueue_core.costs import ClusterReport, PoolReport, Sample, TaskReport
from jobqueue_core.detached import relay
from jobqueue_core.detached.service import ATTACH, PROTOCOL
from jobqueue_core.errors import JobqueueError
from jobqueue_core.version import __version__
from jobqueue_core.views.status import JobList

_Value = TypeVar("_Value")

CONNECT_TIMEOUT = 10
_VALUES = {kind.__name__: kind for kind in (ClusterReport, PoolReport, TaskReport, Sample, JobList)}

_last_shown: dict[str, int] = {}
"""By Dask scheduler, the latest message. A cell that is run again makes a second handle."""
_loops: dict[str, Any] = {}
_starting_a_loop = threading.Lock()


def shared_loop(purpose: str) -> Any:
    """Handles are dropped without a close, so none may own a thread."""
    with _starting_a_loop:  # A link that began on one loop would hang on another.
        if purpose not in _loops:
            runner = LoopRunner()
            runner.start()
            _loops[purpose] = runner.loop
        return _loops[purpose]


def in_background(work: Coroutine[Any, Any, _Value]) -> Future[_Value]:
    """On a loop that no client uses, so that any thread may wait for it."""
    return asyncio.run_coroutine_threadsafe(work, shared_loop("links").asyncio_loop)


class _AnswerReader(pickle.Unpickler):
    """Finds our classes by their names alone, since the owner's release may keep them elsewhere."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("jobqueue_core.") and name in _VALUES:
            return _VALUES[name]
        return super().find_class(module, name)


def read_answer(pickled: bytes) -> Any:
    return _AnswerReader(io.BytesIO(pickled)).load()


class Link:
    """Its coroutines run `in_background`. It does not refer to its handle, which can be freed."""

    def __init__(self, name: str, address: str, security: Security) -> None:
        self._name, self.address = name, address
        self._arguments = security.get_connection_args("client")
        self.info = SchedulerInfo(workers={})
        self.greeting: Mapping[str, Any] = {}
        self.why_closed = ""
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Mapping[str, Any]]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._expects_end = self._has_ended = False

    @property
    def versions(self) -> str:
        theirs = self.greeting.get("version", "of an earlier release")
        return (
            f"The cluster {self._name!r} runs jobqueue-core {theirs}, and this process has "
            f"{__version__}"
        )

    async def open(self) -> None:
        """Raises `OSError` if nothing answers."""
        self._comm = comm = await self._connect()
        try:
            # An operation that it lacks would put a traceback in the owner's log.
            if await send_recv(comm, op="get_metadata", keys=[ATTACH], default=False):
                self.greeting = await send_recv(comm, op=ATTACH, protocol=PROTOCOL)
            if self.greeting.get("protocol") != PROTOCOL:
                raise JobqueueError(f"{self.versions}. Use the same version in both.")
            self._take(await comm.read())
        except BaseException:
            comm.abort()
            raise
        self.while_open(self._follow())

    def while_open(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(work))

    async def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, list[str]]:
        """The value of one of the cluster's methods or attributes, and the warnings it gave."""
        if self.why_closed:
            raise JobqueueError(self.why_closed)
        call, number = cloudpickle.dumps((name, args, kwargs)), next(self._ids)
        self._replies[number] = asyncio.get_running_loop().create_future()
        try:
            await self._send({"id": number, "call": call})
            reply = await self._replies[number]
        except asyncio.CancelledError:
            await self._send({"cancel": number})
            raise
        finally:
            del self._replies[number]
        try:
            error, value = read_answer(reply["outcome"])
        except Exception as problem:
            message = f"{self.versions}, which cannot read its answer to {name}: {problem!r}."
            raise JobqueueError(message) from problem
        if error:
            raise error
        return value, reply["warnings"]

    async def end_cluster(self) -> None:
        """Return once the owner has ended its jobs. Raises if that fails, or is not known."""
        if self.why_closed:
            raise JobqueueError(self.why_closed)
        self.expect_end()
        try:
            await self.call("close")
        except JobqueueError:
            if not self._has_ended:  # The news of the end overtakes the reply.
                raise

    def expect_end(self) -> None:
        self._expects_end = True

    async def relay_dashboard(self, listener: Any) -> None:
        self.while_open(relay.from_browsers(listener, self._connect))

    async def close(self, why: str) -> None:
        if self.why_closed:
            return
        self.why_closed = why
        self.info = SchedulerInfo(self.info, workers={})
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(JobqueueError(why))
        self._comm.abort()
        for task in self._tasks:
            task.cancel()

    async def _connect(self) -> Comm:
        comm: Comm = await connect(self.address, CONNECT_TIMEOUT, **self._arguments)
        return comm

    async def _send(self, message: Mapping[str, Any]) -> None:
        with contextlib.suppress(OSError):  # `_follow` notices that too, and fails every call.
            await self._comm.write(message)

    async def _follow(self) -> None:
        news: Mapping[str, Any] = {}
        try:
            while not news.get("closed"):
                news = await self._comm.read()
                self._take(news)
            why, self._has_ended = f"The cluster {self._name!r} has ended.", True
            if failure := news.get("failure"):
                why = f"The cluster {self._name!r} failed as it closed: {failure}"
                self._has_ended = False
        except OSError:
            why = (
                f"The connection to the cluster {self._name!r} is lost. If it still runs, the "
                "call that made this handle attaches to it again."
            )
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            why = f"{self.versions}, which cannot read its news: {error!r}."
        if not self._expects_end:
            logs.tell_user(logging.WARNING, why)
        await self.close(why)

    def _take(self, news: Mapping[str, Any]) -> None:
        if "info" in news:
            self.info = SchedulerInfo(news["info"])
        for serial, level, text in news.get("messages", ()):
            if serial > _last_shown.get(self.info["id"], 0):
                _last_shown[self.info["id"]] = serial
                logs.tell_user(level, text)
        if "reply" in news:
            waiting = self._replies.get(news["reply"]["id"])
            if waiting and not waiting.done():
                waiting.set_result(news["reply"])
