"""The owner's end of the connection to each handle, through the Dask scheduler's port.

A handle sends `ATTACH`, and is told our `PROTOCOL` and version. From then on it sends calls, each
with an ``id`` and a pickled ``call``, or ``cancel`` and an id. We send whatever is new, as any of
``info`` (the ``scheduler_info``), ``messages``, ``reply`` and ``closed`` with its ``failure``.
All share one connection, so no reply arrives before the warnings and workers that it speaks of.

New keys and new methods need no new `PROTOCOL`: an older peer ignores or refuses them by itself.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import inspect
import itertools
import logging
import pickle
import socket
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from distributed import Scheduler, SchedulerPlugin
from distributed.comm.core import Comm
from distributed.core import Status

from jobqueue_core.batch.request import JobRequest
from jobqueue_core.costs import Bill
from jobqueue_core.dask_features import Feature, Features
from jobqueue_core.detached import relay
from jobqueue_core.errors import JobqueueError
from jobqueue_core.fleet import Fleet
from jobqueue_core.host.folder import Folder
from jobqueue_core.logs import ClusterLog
from jobqueue_core.options.schema import ClusterOptions
from jobqueue_core.results import Lasting, StoreKeys
from jobqueue_core.tasks import Lessons, Workload, clients_have_heard
from jobqueue_core.version import __version__

HANDLES = Feature(
    "a handle from connect() or detach=True cannot steer the cluster",
    {"scheduler:handlers": "Gets operations of ours."},
)

PROTOCOL = 1
ATTACH = "jobqueue_attach"
"""The operation, and the key in Dask's metadata which says that there is one."""

# Seconds between two looks for news to send.
_NEWS_INTERVAL = 0.2
# Seconds that a close waits for the handles to hang up, and between two looks.
_TO_HANG_UP, _HANG_UP_INTERVAL = 1, 0.01
# This many of the latest warnings that no handle has heard are kept for the next.
_UNHEARD_KEPT = 20
# Seconds in which whoever started the cluster can attach, however short its idle_limit is.
_TO_ATTACH = 30

Message = tuple[int, int, str]
"""A serial number, a level of `logging`, and the text."""


@dataclass(frozen=True, kw_only=True)
class Served:
    """What a cluster shows its handles and its owner's main program."""

    cluster: Any
    """A handle may call its methods and read its attributes."""
    operations: dict[str, Callable[..., Any]]
    """What else a handle may call, by name."""
    options: ClusterOptions
    log: ClusterLog
    dashboard: tuple[str, int]
    folder: Callable[[], Folder]
    """Where its keys are."""
    fleets: Sequence[Fleet]
    bill: Bill
    workload: Workload
    lessons: Lessons | None
    somebody_waits: Callable[[], bool]
    features: Features
    lasting: Lasting
    targets: Callable[[], list[tuple[str, dict[str, Any]]]]
    """The calls of ``scale`` and ``adapt`` that hold."""


class CampaignHooks(Protocol):
    """What a cluster asks of its campaign as it starts."""

    def store_keys(self, first_pool: JobRequest) -> StoreKeys: ...

    def before_jobs(self, bill: Bill, fleets: Sequence[Fleet]) -> None: ...


class Service(SchedulerPlugin):
    """Answers the calls of all handles, and passes the cluster's messages on to them."""

    name = "jobqueue-handles"

    def __init__(self, scheduler: Scheduler, features: Features, served: Served) -> None:
        self.served = served
        self.keeps_unheard = False
        """Whether warnings that no handle has heard wait for the next."""
        self.notice: Message | None = None
        """A warning that holds until the end, so that every later handle gets it too."""
        self.failure = ""
        """What went wrong as the jobs were ended."""
        self.is_shut_down = False
        """Whether a handle has asked for the end, as opposed to Dask or a client."""
        self.last_call = time.monotonic() + _TO_ATTACH
        self._serials = itertools.count(1)
        self._unheard: collections.deque[Message] = collections.deque(maxlen=_UNHEARD_KEPT)
        self._peers: set[_Peer] = set()
        served.log.listeners.append(self.tell)
        served.operations.update(adapt=self._adapt, set_max_core_hours=self._set_max_core_hours)
        scheduler.add_plugin(self, name=self.name)
        if features.has(HANDLES):
            scheduler.handlers |= {ATTACH: self._attend, relay.OPERATION: self._relay}
            scheduler.set_metadata([ATTACH], True)

    @classmethod
    def of(cls, cluster: Any) -> Service:
        service: Service = cluster.scheduler.plugins[cls.name]
        return service

    def tell(self, level: int, text: str) -> Message:
        """Any thread may call it."""
        message = next(self._serials), level, text
        peers = list(self._peers)
        for peer in peers:
            peer.messages.append(message)
        if not peers and self.keeps_unheard and level >= logging.WARNING:
            self._unheard.append((message[0], level, f"At {time.strftime('%a %H:%M')}: {text}"))
        return message

    def restart(self, scheduler: Scheduler) -> None:
        scheduler.set_metadata([ATTACH], True)  # Dask has just cleared it.

    async def before_close(self) -> None:
        for peer in list(self._peers):
            await peer.send(closed=True, failure=self.failure)
        # A client whose handle has not yet heard would try to connect again.
        deadline = time.monotonic() + _TO_HANG_UP
        while self._peers and time.monotonic() < deadline:
            await asyncio.sleep(_HANG_UP_INTERVAL)

    async def _attend(self, comm: Comm, protocol: int, **newer_keys: Any) -> Status:
        version, host = __version__, socket.gethostname()
        dashboard = self.served.dashboard
        await comm.write(
            {"protocol": PROTOCOL, "version": version, "host": host, "dashboard": dashboard}
        )
        if protocol != PROTOCOL:
            return Status.dont_reply
        while "id" not in self._info():  # Its ledger shows a cluster that is still starting.
            await asyncio.sleep(_NEWS_INTERVAL)
        peer = _Peer(comm, self._info)
        missed = {message[0]: message for message in [*filter(None, [self.notice]), *self._unheard]}
        peer.messages.extend(sorted(missed.values()))
        self._unheard.clear()
        self._peers.add(peer)
        following = asyncio.create_task(peer.follow())
        tasks: dict[int, asyncio.Task[None]] = {}
        try:
            with contextlib.suppress(OSError):
                while True:
                    request = await comm.read()
                    tasks = {key: task for key, task in tasks.items() if not task.done()}
                    if "call" in request:
                        tasks[request["id"]] = asyncio.create_task(self._answer(peer, request))
                    elif request.get("cancel") in tasks:
                        tasks[request["cancel"]].cancel()
        except (LookupError, TypeError, AttributeError) as error:
            self.served.log.warn(
                f"A handle sent what jobqueue-core {version} cannot read: {error!r}."
            )
            comm.abort()
        finally:
            self._peers.discard(peer)
            following.cancel()
            for task in tasks.values():  # Or a wait for workers would count as use for ever.
                task.cancel()
        return Status.dont_reply

    async def _answer(self, peer: _Peer, request: Mapping[str, Any]) -> None:
        self.last_call = time.monotonic()
        caught: list[warnings.WarningMessage] = []
        try:
            name, args, kwargs = pickle.loads(request["call"])
            self.is_shut_down |= name in ("close", "shutdown")
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                value = self._find(name)(*args, **kwargs)
            outcome = pickle.dumps((None, await value if inspect.isawaitable(value) else value))
        except Exception as error:
            outcome = _pickled_error(error)
        said = [str(warning.message) for warning in caught]
        await peer.send(reply={"id": request["id"], "outcome": outcome, "warnings": said})

    def _info(self) -> Mapping[str, Any]:
        info: Mapping[str, Any] = self.served.cluster.scheduler_info
        return info

    def _find(self, name: str) -> Callable[..., Any]:
        """The function to run for a handle that calls ``name``."""
        if name in self.served.operations:
            return self.served.operations[name]
        if name not in dir(self.served.cluster):
            raise JobqueueError(
                f"The cluster runs jobqueue-core {__version__}, which has no {name}. "
                "Use the same version in both processes."
            )
        member = getattr(self.served.cluster, name)
        return member if callable(member) else lambda: member

    def _adapt(self, *args: Any, **options: Any) -> tuple[float, float]:
        """The `Adaptive` itself cannot leave this process."""
        adaptive = self.served.cluster.adapt(*args, **options)
        return adaptive.minimum, adaptive.maximum

    async def _set_max_core_hours(self, core_hours: float | None) -> None:
        self.served.cluster.max_core_hours = core_hours
        await clients_have_heard()

    async def _relay(self, comm: Comm, is_users: bool) -> Status:
        await relay.to_server(comm, *self.served.dashboard, is_users=is_users)
        return Status.dont_reply


class _Peer:
    """One handle, and what it has yet to be sent."""

    def __init__(self, comm: Comm, info: Callable[[], Mapping[str, Any]]) -> None:
        self._comm, self._info = comm, info
        self._workers_sent: set[str] | None = None
        self.messages: collections.deque[Message] = collections.deque()

    async def follow(self) -> None:
        while True:
            await self.send()
            await asyncio.sleep(_NEWS_INTERVAL)

    async def send(self, **news: Any) -> None:
        info = self._info()
        if info["workers"].keys() != self._workers_sent:
            self._workers_sent = set(info["workers"])
            news["info"] = {**info, "workers": dict(info["workers"])}
        if self.messages:
            news["messages"] = [self.messages.popleft() for _ in range(len(self.messages))]
        if news:
            with contextlib.suppress(OSError):  # The reader notices that too.
                await self._comm.write(news)


def _pickled_error(error: Exception) -> bytes:
    try:
        pickled = pickle.dumps((error, None))
        pickle.loads(pickled)
    except Exception:
        return pickle.dumps((JobqueueError(repr(error)), None))
    return pickled
