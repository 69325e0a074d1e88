"""Reaches a cluster that another process of the same user runs."""

# Cluster has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from distributed.comm.core import CommClosedError
from distributed.core import Status, rpc
from distributed.deploy.cluster import Cluster
from distributed.objects import SchedulerInfo
from distributed.utils import LoopRunner

from jobqueue_core.batch.folder import Folder
from jobqueue_core.batch.ledger import Ledger
from jobqueue_core.cluster.security import load_client_keys
from jobqueue_core.errors import JobqueueError, suggest

_TIMEOUT = 10


@functools.cache
def _shared_loop() -> Any:
    """Handles are dropped without a close, so none may own a thread."""
    runner = LoopRunner()
    runner.start()
    return runner.loop


class RunningCluster(Cluster):
    """A handle on it. As dask-ctl expects, `close` ends the cluster itself; a client's does not."""

    def __init__(self, cluster_id: str, facts: dict[str, Any]) -> None:
        super().__init__(name=facts["name"], quiet=True, loop=_shared_loop())
        try:
            options = facts["options"]
            shared = None if options.get("submit_host") else Path(options["shared_temp_directory"])
            folder = Folder.of(cluster_id, shared)
            self.security = load_client_keys(folder)
            arguments = self.security.get_connection_args("client")
            self._connect = functools.partial(
                rpc, facts["address"], connection_args=arguments, timeout=_TIMEOUT
            )
            self.scheduler_comm = self._connect()
            self.scheduler_info = SchedulerInfo(self.sync(self._ask, "identity"))
        except OSError as error:
            raise JobqueueError(f"The cluster {self.name!r} does not answer: {error}") from error
        self.status = Status.running

    @classmethod
    def from_name(cls, name: str) -> RunningCluster:
        clusters = dict(_not_dead())
        chosen = [i for i, facts in clusters.items() if name in (i, facts["name"])]
        if len(chosen) > 1:
            raise JobqueueError(
                f"Several clusters are named {name!r}. Use an id: {', '.join(chosen)}."
            )
        if not chosen:
            hint = suggest(name, (facts["name"] for facts in clusters.values()))
            raise JobqueueError(f"No cluster named {name!r} is running.{hint} See `jobqueue ps`.")
        return cls(chosen[0], clusters[chosen[0]])

    def scale(self, n: int | None = None, **amounts: Any) -> Any:
        return self.sync(self._ask, "jobqueue_scale", amounts={"n": n, **amounts})

    async def _ask(self, operation: str, **message: Any) -> Any:
        # A connection of its own, since the caller may be on any event loop.
        async with self._connect() as comm:
            return await getattr(comm, operation)(**message)

    async def _close(self) -> None:
        with contextlib.suppress(CommClosedError):
            await self._ask("terminate")
        await super()._close()

    def __await__(self) -> Any:
        async def itself() -> RunningCluster:
            return self

        return itself().__await__()

    def __del__(self, _warn: Any = None) -> None:
        """Dropping a handle is no leak."""


async def discover() -> AsyncIterator[tuple[str, type[RunningCluster]]]:
    """dask-ctl's entry point."""
    for _, facts in _not_dead():
        yield facts["name"], RunningCluster


def _not_dead() -> Iterator[tuple[str, dict[str, Any]]]:
    addresses = set()  # Each pool of a cluster has a ledger.
    for ledger in Ledger.all():
        with contextlib.suppress(JobqueueError):
            if ledger.owner() != "dead" and (facts := ledger.facts())["address"] not in addresses:
                addresses.add(facts["address"])
                yield ledger.path.name, facts
