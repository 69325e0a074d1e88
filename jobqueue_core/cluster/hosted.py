"""A Dask `Cluster` whose scheduler runs in this process: its start, its close and its views."""

# Cluster has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import asyncio
import contextlib
import datetime
import logging
import threading
import warnings
from collections.abc import Awaitable, Callable, Generator
from typing import Any

import distributed.core
from distributed import Scheduler
from distributed.comm.addressing import get_address_host
from distributed.core import Status, rpc
from distributed.deploy.adaptive import Adaptive
from distributed.deploy.cluster import Cluster
from distributed.security import Security
from distributed.utils import LoopRunner, format_dashboard_link

from jobqueue_core import dask_features as features
from jobqueue_core import logs
from jobqueue_core.detached.service import Service
from jobqueue_core.errors import JobqueueError
from jobqueue_core.security import tls
from jobqueue_core.views.dashboard import EVERYWHERE, notebook_view, with_pool_controls

ENCRYPTED_PROTOCOLS = ("tls", "wss")

_LOG_LINES_KEPT = 1000
# Dask sends to clients in batches, these seconds apart, and each takes some turns of the loop.
_BATCH_INTERVAL, _TURNS_TO_REACH_A_CLIENT = 0.01, 20
# Two threads that make a Scheduler at once race to import its dashboard.
_ONE_AT_A_TIME = threading.Lock()


class Done:
    """What a method returns that has nothing to wait for, but that its caller may await."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


async def clients_have_heard() -> None:
    """Give the Dask scheduler's latest news the time to reach its clients."""
    for _ in range(_TURNS_TO_REACH_A_CLIENT):
        await asyncio.sleep(_BATCH_INTERVAL)


class HostedCluster(Cluster):
    """A subclass fills in the methods that raise `NotImplementedError`, and calls `_launch`."""

    scheduler: Scheduler | None = None
    security: Security

    def __init__(self, name: str, *, asynchronous: bool, loop: Any) -> None:
        self._runner = None if asynchronous else LoopRunner(loop=loop)
        if self._runner:
            self._runner.start()
            loop = self._runner.loop
        super().__init__(asynchronous=asynchronous, loop=loop, name=name, quiet=True)
        self._asynchronous = asynchronous
        self._starting: asyncio.Future[None] | None = None
        self._closing: asyncio.Future[None] | None = None
        self._cleanups = contextlib.ExitStack()
        self._service = Service()
        self._features = features.Features(self, self._warn)
        self._log_lines: list[tuple[datetime.datetime, str]] = []
        if self._features.has(features.CLUSTER_LOG):
            self._cluster_manager_logs = self._log_lines

    async def _scheduler_recipe(self) -> tuple[Callable[[], Scheduler], str | int]:
        """A function that makes the Dask scheduler, and the level below which its log is hidden."""
        raise NotImplementedError

    async def _start_jobs(self, scheduler: Scheduler) -> None:
        raise NotImplementedError

    async def _end_jobs(self) -> None:
        raise NotImplementedError

    async def _await_workers(self, n_workers: int, timeout: float | str | None) -> None:
        raise NotImplementedError

    def _tables_html(self, *, with_jobs: bool, dashboard_link: str = "") -> str:
        raise NotImplementedError

    def _pool_names(self) -> list[str]:
        raise NotImplementedError

    # Starting

    def _launch(self) -> None:
        """Start now, unless the caller is to await that."""
        if not self._asynchronous and not self.asynchronous:
            try:
                self.sync(self._started)
            except BaseException:
                self.close()
                raise

    def __await__(self) -> Generator[Any, None, Any]:
        return self._started().__await__()

    async def _started(self) -> HostedCluster:
        if self._starting is None and self._closing is None:
            self._starting = asyncio.ensure_future(self._start())
        try:
            if self._starting:
                await asyncio.shield(self._starting)
        except Exception:
            await self._close()
            raise
        return self

    async def _start(self) -> None:
        self.status = Status.starting
        make_scheduler, silence_logs = await self._scheduler_recipe()
        if silence_logs:
            self._cleanups.enter_context(logs.silenced(silence_logs))
        with _ONE_AT_A_TIME, warnings.catch_warnings():
            # A second cluster moves its dashboard to a free port, and dashboard_link says which.
            warnings.filterwarnings("ignore", "Port 8787 is already in use")
            self.scheduler = scheduler = make_scheduler()
        await scheduler
        self._features.live_objects["scheduler"] = scheduler
        self.scheduler_comm = rpc(
            scheduler.address, connection_args=self.security.get_connection_args("client")
        )
        if scheduler.address.partition("://")[0] in ENCRYPTED_PROTOCOLS:
            await tls.protect_connections(scheduler, self._features, self._cleanups)
        await self._start_jobs(scheduler)
        self._features.has(features.ERRORS_IN_WAITS)  # Dask would not call us, so warn now.
        if self._features.has(features.LIVE_INFO):
            await super()._start()
        else:
            self.scheduler_info = scheduler.identity()
        self.status = Status.running

    def _serve_handles(self, find: Callable[[str], Callable[..., Any]]) -> None:
        """Let whoever holds the cluster's keys call the functions that ``find`` gives by name."""

        async def scale(amounts: dict[str, Any]) -> None:
            find("scale")(**amounts)

        if self.scheduler and self._features.has(features.REMOTE_SCALING):
            self.scheduler.handlers["jobqueue_scale"] = scale  # For handles of other versions.
            dashboard = self._dashboard_socket(self.scheduler)
            self._service.serve(self.scheduler, find, lambda: self.scheduler_info, dashboard)

    # Closing

    def close(self, timeout: float | None = None) -> Any:
        """End every job, and stop the Dask scheduler."""
        closed = super().close(timeout)
        if self._runner and not self.asynchronous:
            self._runner.stop()
        return closed

    def shutdown(self) -> Any:
        """The same as `close`, for a program that may also be given a detached cluster."""
        return self.close()

    async def _close(self) -> None:
        # Shielded: an impatient caller must not leave jobs half cancelled.
        await asyncio.shield(self._begin_closing())

    def _begin_closing(self) -> asyncio.Future[None]:
        if self._closing is None:
            self._closing = asyncio.ensure_future(self._close_once())
        return self._closing

    async def _close_once(self) -> None:
        if self._starting:
            await asyncio.wait([self._starting])
        self.status = Status.closing
        async with contextlib.AsyncExitStack() as steps:  # All run, in reverse, whatever fails.
            steps.callback(self._uncache_handlers)
            steps.enter_context(self._cleanups)
            steps.push_async_callback(self._close_base)
            if self.scheduler:
                steps.push_async_callback(self.scheduler.close)
            steps.push_async_callback(self._stop_watching)
            steps.push_async_callback(self._end_jobs)

    async def _stop_watching(self) -> None:
        if self._features.has(features.LIVE_INFO) and self._watch_worker_status_comm:
            await self._watch_worker_status_comm.close()

    async def _close_base(self) -> None:
        if self._features.has(features.LIVE_INFO):
            await super()._close()
        elif self.scheduler_comm:
            await self.scheduler_comm.close_rpc()
        self.status = Status.closed

    def _uncache_handlers(self) -> None:
        if self._features.has(features.FREEING):
            distributed.core._expects_comm.cache_clear()
            distributed.core.has_keyword.cache_clear()  # type: ignore[attr-defined]

    def _close_at_exit(self) -> bool:
        """Close in the ordinary way, unless the event loop has already stopped."""
        loop: Any = self.loop
        if self._asynchronous or not loop.asyncio_loop.is_running():
            return False
        self.close()
        return True

    # While it runs

    def _on_loop(self, change: Callable[[], None]) -> Awaitable[None] | None:
        """Make a quick change on the event loop, from either side of it."""
        if self.status in (Status.closing, Status.closed):
            raise JobqueueError("The cluster is closed.")
        if self.asynchronous:
            change()
            return Done()

        async def make_change() -> None:
            change()

        self.sync(make_change)
        return None

    @property
    def _is_on_users_loop(self) -> bool:
        return self._runner is None

    def _record(self, level: int, message: str) -> None:
        logs.tell_user(level, message)
        if level >= logging.INFO:
            self._service.tell(level, message)
            self._log_lines.append((datetime.datetime.now(), message))
            del self._log_lines[:-_LOG_LINES_KEPT]

    def _warn(self, message: str) -> None:
        self._record(logging.WARNING, message)

    def _announce(self, message: str) -> None:
        """Warn every client too, and each handle that attaches later. Any thread may call it."""
        logs.tell_user(logging.WARNING, message)
        self._service.notice = self._service.tell(logging.WARNING, message)
        if self.scheduler:
            # A client passes what it gets on this topic to warnings.warn.
            self.scheduler.loop.add_callback(self.scheduler.log_event, "warn", message)

    async def _wait_for_workers(
        self, n_workers: int = 0, timeout: float | str | None = None
    ) -> None:
        await self._await_workers(n_workers, timeout)

    def _workers_ready(self) -> int:
        """``scheduler_info`` lags behind the Dask scheduler, and is what callers read next."""
        running = len(self.scheduler.running) if self.scheduler else 0
        if not self._features.has(features.LIVE_INFO):
            return running
        return min(running, len(self.scheduler_info["workers"]))

    def _update_worker_status(self, op: str, msg: Any) -> None:
        with contextlib.suppress(KeyError):
            super()._update_worker_status(op, msg)

    # Views

    @property
    def dashboard_link(self) -> str:
        """Where the dashboard is, in the form that ``distributed.dashboard.link`` sets."""
        if self.scheduler is None or self.scheduler_comm is None:
            return ""
        host, port = self._dashboard_socket(self.scheduler)
        if host in EVERYWHERE:
            host = get_address_host(self.scheduler_address)
        return str(format_dashboard_link(host, port))

    def _dashboard_socket(self, scheduler: Any) -> tuple[str, int]:
        if not self._features.has(features.DASHBOARD_HOST):
            return EVERYWHERE[0], scheduler.identity()["services"].get("dashboard", 0)
        return scheduler.http_server.address, scheduler.http_server.port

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

    def _tell_widget_of(self, adaptive: Adaptive) -> None:
        self._adaptive = adaptive
