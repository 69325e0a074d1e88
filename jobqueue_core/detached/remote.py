"""A Dask `Cluster` whose scheduler runs in another process: its start, its close and its views."""

# Cluster has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import socket
import warnings
import weakref
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from distributed.comm.addressing import get_address_host
from distributed.core import Status, rpc
from distributed.deploy.cluster import Cluster
from distributed.security import Security
from distributed.utils import format_dashboard_link

from jobqueue_core import dask_features as features
from jobqueue_core.detached import relay
from jobqueue_core.detached.link import CONNECT_TIMEOUT, Link, in_background, shared_loop
from jobqueue_core.errors import JobqueueError
from jobqueue_core.host.executor import SerialExecutor
from jobqueue_core.security import tls_errors
from jobqueue_core.views.dashboard import EVERYWHERE, notebook_view, with_pool_controls

_Value = TypeVar("_Value")

# Seconds for a call that waits for nothing. A Dask scheduler can be busy with one graph for long.
_ANSWER_TIMEOUT = 120


class RemoteCluster(Cluster):
    """A subclass calls `_open`, at once or from `_get_ready`, and fills in `_leave`."""

    def __init__(self, name: str, *, asynchronous: bool = False, loop: Any = None) -> None:
        self._link: Link | None = None
        loop = loop if asynchronous else loop or shared_loop("clients")
        super().__init__(asynchronous=asynchronous, loop=loop, name=name, quiet=True)
        self._asynchronous = asynchronous
        self._features = features.Features(self, logging.getLogger("jobqueue").warning)
        self._tables: dict[bool, Future[Any]] = {}
        self._shown: dict[bool, str] = {}
        self._is_tunnelled = False

    async def _get_ready(self) -> None:
        """Whatever is still to be done when the handle is awaited, as each new `Client` does."""

    def _leave(self) -> None:
        """What `close` does. It blocks."""
        raise NotImplementedError

    # The connection

    def _open(self, address: str, security: Security, *, is_tunnelled: bool = False) -> None:
        """Raises `OSError` if nothing answers."""
        if security.require_encryption and self._features.has(features.TLS_FIX):
            tls_errors.clear_them_on_close()
        link = Link(self.name, address, security)
        self._result(link.open(), _ANSWER_TIMEOUT)
        self._link, self.security, self._is_tunnelled = link, security, is_tunnelled
        arguments = security.get_connection_args("client")
        self.scheduler_comm = rpc(address, connection_args=arguments, timeout=CONNECT_TIMEOUT)
        weakref.finalize(self, _hang_up, link).atexit = False

    def _disconnect(self) -> None:
        if self._link:
            _hang_up(self._link).result()
        self.loop.add_callback(self._stop_callbacks)  # type: ignore[union-attr]

    async def _stop_callbacks(self) -> None:
        for callback in self.periodic_callbacks.values():
            callback.stop()
        if self.scheduler_comm:
            await self.scheduler_comm.close_rpc()

    @property
    def _linked(self) -> Link:
        if self._link is None:
            raise JobqueueError("Await the cluster first.")
        return self._link

    @property
    def status(self) -> Status:
        if self._link is None:
            return Status.created
        return Status.closed if self._link.why_closed else Status.running

    @status.setter
    def status(self, value: Status) -> None:
        """Dask sets it, but the connection knows."""

    @property
    def scheduler_info(self) -> Any:
        return self._link.info if self._link else {"workers": {}}

    @scheduler_info.setter
    def scheduler_info(self, value: Any) -> None:
        if self._link:
            self._link.info = value

    def __await__(self) -> Generator[Any, None, Any]:
        async def itself() -> RemoteCluster:
            await self._get_ready()
            return self

        return itself().__await__()

    def close(self, timeout: float | None = None) -> Any:
        return self.sync(self._close, callback_timeout=timeout)

    async def _close(self) -> None:
        await self._off_loop(self._leave)

    def __del__(self, _warn: Any = None) -> None:
        """Dropping a handle is no leak."""

    # Calls

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A method or attribute of the cluster itself, which answers at once. It blocks."""
        call = self._linked.call(name, *args, **kwargs)
        value, said = self._result(call, _ANSWER_TIMEOUT)
        for message in said:
            warnings.warn(message, stacklevel=3)
        return value

    async def _await_call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """The same for one that may take long."""
        value, _ = await asyncio.wrap_future(
            in_background(self._linked.call(name, *args, **kwargs))
        )
        return value

    def _result(self, work: Coroutine[Any, Any, _Value], seconds: float) -> _Value:
        future = in_background(work)
        try:
            if not concurrent.futures.wait([future], seconds).done:
                raise JobqueueError(f"The cluster {self.name!r} gave no answer in {seconds} s.")
            return future.result()
        finally:
            future.cancel()

    @staticmethod
    async def _off_loop(work: Callable[[], _Value]) -> _Value:
        with contextlib.closing(SerialExecutor("jobqueue handle")) as thread:
            return await thread.run(work)

    async def _wait_for_workers(self, n_workers: int = 0, timeout: Any = None) -> None:
        await self
        if self._linked.takes_calls:
            await self._await_call("wait_for_workers", n_workers, timeout)
        else:
            await super()._wait_for_workers(n_workers, timeout)

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Any:
        """The logs of the cluster itself, the Dask scheduler and the workers."""
        if not self._linked.takes_calls:
            return super().get_logs(cluster, scheduler, workers)
        return self.sync(self._await_call, "get_logs", cluster, scheduler, workers)

    # Views

    @property
    def dashboard_link(self) -> str:
        if self._link is None or not self._link.takes_calls:
            return str(super().dashboard_link)
        host, port = self._link.greeting["dashboard"]
        is_here = self._host == socket.gethostname()
        if self._is_tunnelled or not (is_here or host in EVERYWHERE):
            host, port = "127.0.0.1", self._relay_port
        elif host in EVERYWHERE:
            host = get_address_host(self.scheduler_address)
        return str(format_dashboard_link(host, port))

    @property
    def _host(self) -> str:
        return str(self._linked.greeting["host"])

    @functools.cached_property
    def _relay_port(self) -> int:
        listener = relay.listener_on(self._linked.greeting["dashboard"][1])
        port: int = listener.getsockname()[1]
        in_background(self._linked.relay_dashboard(listener))
        return port

    def _tables_html(self, *, with_jobs: bool) -> str:
        """The widget asks on the clients' event loop, and there gets the last that has arrived."""
        if self.status is not Status.running or not self._linked.takes_calls:
            return ""
        keywords = {"with_jobs": with_jobs, "dashboard_link": self.dashboard_link}
        with contextlib.suppress(JobqueueError):
            if not self.asynchronous or with_jobs not in self._shown:
                self._shown[with_jobs] = self._call("_tables_html", **keywords)
            elif (asked := self._tables.get(with_jobs)) is None or asked.done():
                self._tables[with_jobs] = in_background(self._fetch_tables(keywords))
        return self._shown.get(with_jobs, "")

    async def _fetch_tables(self, keywords: dict[str, Any]) -> None:
        with contextlib.suppress(JobqueueError):
            tables, _ = await self._linked.call("_tables_html", **keywords)
            self._shown[keywords["with_jobs"]] = tables

    def _repr_html_(self, cluster_status: str | None = None) -> str:
        tables = self._tables_html(with_jobs=True)
        return notebook_view(self, self._features, tables, cluster_status)

    def _scaling_status(self) -> str:
        return self._tables_html(with_jobs=False)

    @property
    def _supports_scaling(self) -> bool:  # type: ignore[override]
        return len(self._pool_names()) == 1

    def _widget(self) -> Any:
        return with_pool_controls(self, super()._widget(), self._pool_names)

    def _pool_names(self) -> list[str]:
        if self.status is not Status.running or not self._linked.takes_calls:
            return []
        return list(self._call("_pool_names"))


def _hang_up(link: Link) -> Future[None]:
    return in_background(link.close("This handle is closed."))
