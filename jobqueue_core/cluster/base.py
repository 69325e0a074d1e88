"""Starts and stops a Dask scheduler in this process. The private names of `Cluster` stay here."""

# Cluster has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import asyncio
import contextlib
import datetime
import html
import logging
import threading
import warnings
from collections.abc import Awaitable, Callable, Generator
from typing import Any

import distributed.core
from dask.widgets import get_template  # type: ignore[attr-defined]
from distributed import Scheduler
from distributed.comm.addressing import get_address_host
from distributed.core import Status, rpc
from distributed.deploy.cluster import Cluster
from distributed.security import Security
from distributed.utils import NoOpAwaitable, format_dashboard_link, silence_logging_cmgr

from jobqueue_core.errors import JobqueueError

logger = logging.getLogger("jobqueue")

_LOG_LINES_KEPT = 1000
# Two threads that make a Scheduler at once race to import its dashboard.
_ONE_AT_A_TIME = threading.Lock()


class HostedCluster(Cluster):
    """A subclass fills in `_start_jobs` and `_end_jobs`, and calls `_launch` last."""

    scheduler: Scheduler | None = None
    security: Security

    def __init__(self, name: str, *, asynchronous: bool, loop: Any) -> None:
        super().__init__(asynchronous=asynchronous, loop=loop, name=name, quiet=True)
        self._asynchronous = asynchronous
        self._starting: asyncio.Future[None] | None = None
        self._closing: asyncio.Future[None] | None = None
        self._cleanups = contextlib.ExitStack()

    async def _start_jobs(self, scheduler: Scheduler) -> None:
        raise NotImplementedError

    async def _end_jobs(self) -> None:
        raise NotImplementedError

    def _launch(self, make_scheduler: Callable[[], Scheduler], silence_logs: str | int) -> None:
        self._make_scheduler, self._silence_logs = make_scheduler, silence_logs
        if not self._asynchronous:
            self._loop_runner.start()
            if not self.asynchronous:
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
        if self._silence_logs:
            self._cleanups.enter_context(silence_logging_cmgr(self._silence_logs))
        with _ONE_AT_A_TIME, warnings.catch_warnings():
            # A second cluster moves its dashboard to a free port, and dashboard_link says which.
            warnings.filterwarnings("ignore", "Port 8787 is already in use")
            self.scheduler = self._make_scheduler()
        await self.scheduler
        self.scheduler_comm = rpc(
            self.scheduler.address, connection_args=self.security.get_connection_args("client")
        )
        await self._start_jobs(self.scheduler)
        await super()._start()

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
            steps.callback(_uncache_handlers)
            steps.enter_context(self._cleanups)
            steps.push_async_callback(super()._close)
            if self.scheduler:
                steps.push_async_callback(self.scheduler.close)
            steps.push_async_callback(self._stop_watching)
            steps.push_async_callback(self._end_jobs)

    async def _stop_watching(self) -> None:
        if self._watch_worker_status_comm:
            await self._watch_worker_status_comm.close()

    def close(self, timeout: float | None = None) -> Any:
        """End every job, and stop the Dask scheduler."""
        closed = super().close(timeout)
        if not self.asynchronous:
            self._loop_runner.stop()
        return closed

    def _close_at_exit(self) -> bool:
        """Close in the ordinary way, unless the event loop has already stopped."""
        loop: Any = self.loop
        if self._asynchronous or not loop.asyncio_loop.is_running():
            return False
        self.close()
        return True

    def _on_loop(self, change: Callable[[], None]) -> Awaitable[None] | None:
        """Make a quick change on the event loop, from either side of it."""
        if self.status in (Status.closing, Status.closed):
            raise JobqueueError("The cluster is closed.")
        if self.asynchronous:
            change()
            return NoOpAwaitable()

        async def make_change() -> None:
            change()

        self.sync(make_change)
        return None

    def _summary_html(self, cluster_status: str | None) -> str:
        """Dask's own, whose template would not escape the name."""
        details = getattr(self.scheduler_info, "_repr_html_", lambda: "Not started.")()
        return str(
            get_template("cluster.html.j2").render(
                type=type(self).__name__,
                name=html.escape(self.name),
                workers=self.scheduler_info["workers"],
                dashboard_link=self.dashboard_link,
                scheduler_info_repr=details,
                cluster_status=cluster_status,
            )
        )

    def _record(self, level: int, message: str) -> None:
        logger.log(level, "%s", message)
        if level >= logging.INFO:
            self._cluster_manager_logs.append((datetime.datetime.now(), message))
            del self._cluster_manager_logs[:-_LOG_LINES_KEPT]

    def _update_worker_status(self, op: str, msg: Any) -> None:
        with contextlib.suppress(KeyError):  # It would end the watcher for good.
            super()._update_worker_status(op, msg)

    @property
    def dashboard_link(self) -> str:
        # Dask assumes that the dashboard listens where the scheduler does.
        if self.scheduler is None or self.scheduler_comm is None:
            return ""
        server: Any = self.scheduler.http_server
        everywhere = server.address in ("0.0.0.0", "::")
        host = get_address_host(self.scheduler_address) if everywhere else server.address
        return str(format_dashboard_link(host, server.port))


def _uncache_handlers() -> None:
    """Dask caches facts about a scheduler's methods, which would keep each closed cluster alive."""
    for name in ("_expects_comm", "has_keyword"):
        with contextlib.suppress(AttributeError):
            getattr(distributed.core, name).cache_clear()
