"""The handle on a cluster that another process of the same user runs."""

# Cluster has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import socket
import sys
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from distributed.comm.addressing import get_address_host
from distributed.core import Status, rpc
from distributed.utils import format_dashboard_link

from jobqueue_core import logs
from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.costs import ClusterReport, find_report
from jobqueue_core.dask_features import Features
from jobqueue_core.detached import finding, relay
from jobqueue_core.detached.finding import Found
from jobqueue_core.detached.link import CONNECT_TIMEOUT, Link, in_background, shared_loop
from jobqueue_core.detached.on_this_host import STOP_TIMEOUT
from jobqueue_core.detached.places import stop_through_files
from jobqueue_core.errors import JobqueueError
from jobqueue_core.host.background import import_path
from jobqueue_core.host.executor import Done, SerialExecutor
from jobqueue_core.model import JobRecord
from jobqueue_core.security import keys_for, protect_this_process
from jobqueue_core.tasks import mark_own_timeouts
from jobqueue_core.views.dashboard import EVERYWHERE
from jobqueue_core.views.notebook import ClusterWithTables

_Value = TypeVar("_Value")

# Seconds for a call that waits for nothing. A Dask scheduler can be busy with one graph for long.
_ANSWER_TIMEOUT = 120
# Seconds between two looks at sys.path.
_PATH_INTERVAL = 0.1
# A cluster that hangs must still be attached to, and stopped, soon.
_REPORT_TIMEOUT = 5


def _forwarded(name: str) -> Any:
    """A property of the cluster itself, as one of the handle."""
    return property(lambda handle: handle._call(name), doc=f"As `JobqueueCluster.{name}`.")


@dataclass(frozen=True)
class Adapting:
    """What a handle's ``adapt()`` returns. The bounds are in workers."""

    minimum: float
    maximum: float
    stop: Callable[[], None] = field(repr=False)


class RunningCluster(ClusterWithTables):
    """What `connect` returns, and `make_cluster` for a detached cluster.

    It has the methods and views of the cluster itself, and shows its warnings.
    """

    jobs: list[JobRecord] = _forwarded("jobs")
    n_workers: int = _forwarded("n_workers")
    job_header: str = _forwarded("job_header")
    requested: set[str] = _forwarded("requested")
    plan: set[str] = _forwarded("plan")

    def __init__(
        self,
        find: Callable[[], Found],
        *,
        shutdown_on_close: bool,
        asynchronous: bool = False,
        loop: Any = None,
    ) -> None:
        """``find`` may block for long. If ``asynchronous``, it runs when the handle is awaited."""
        self._link: Link | None = None
        loop = loop if asynchronous else loop or shared_loop("clients")
        super().__init__(asynchronous=asynchronous, loop=loop, name="", quiet=True)
        self._asynchronous = asynchronous
        self._tables: dict[bool, Future[Any]] = {}
        self._shown: dict[bool, str] = {}
        self.shutdown_on_close = shutdown_on_close
        self._find = find
        mark_own_timeouts()
        self._attaching: asyncio.Future[None] | None = None
        self._sends_import_path = False
        self._last_report: ClusterReport | None = None
        """For when no stored one is at hand."""
        self._report_id = ""
        """The name may go to a later cluster."""
        if not asynchronous:
            self._attach()

    @classmethod
    def from_name(cls, name: str) -> RunningCluster:
        """As dask-ctl expects, closing it ends the cluster."""
        return cls(functools.partial(finding.by_name, name), shutdown_on_close=True)

    def scale(self, n: int | None = None, **amounts: Any) -> Any:
        """Ask for ``n`` workers, or for ``jobs``, ``cores`` or ``memory``, of a ``pool``."""
        self._call("scale", n, **amounts)
        return Done() if self.asynchronous else None

    def scale_down(self, workers: Any) -> Any:
        """Give up the jobs of these workers, by name, after moving their results."""
        self._call("scale_down", list(workers))
        return Done() if self.asynchronous else None

    @property
    def max_core_hours(self) -> float | None:
        """The limit for all pools. If you raise it, tasks that failed for it run again."""
        return cast("float | None", self._call("max_core_hours"))

    @max_core_hours.setter
    def max_core_hours(self, core_hours: float | None) -> None:
        self._call("set_max_core_hours", core_hours)

    def adapt(  # type: ignore[override]
        self, *args: Any, pool: str | Sequence[str] | None = None, **options: Any
    ) -> Adapting:
        """As `JobqueueCluster.adapt`. It goes on in the cluster's process when this one ends."""
        minimum, maximum = self._call("adapt", *args, pool=pool, **options)
        return Adapting(minimum, maximum, functools.partial(self._call, "stop_adapting", pool))

    def job_script(self, pool: str | None = None) -> str:
        """As `JobqueueCluster.job_script`."""
        return str(self._call("job_script", pool))

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Any:
        """The logs of the cluster itself, the Dask scheduler and the workers."""
        return self.sync(self._await_call, "get_logs", cluster, scheduler, workers)

    def report(self) -> ClusterReport:
        """As `JobqueueCluster.report`, also once the cluster has ended.

        Through ``ssh``, it then shows the state just before this handle's `shutdown`.
        """
        if self._linked.why_closed and self._report_id:
            with contextlib.suppress(JobqueueError):  # It had no job, or is behind ssh.
                return find_report(self._report_id)
        return self._last_report or cast("ClusterReport", self._call("report"))

    def shutdown(self) -> Any:
        """End the cluster and its jobs for every process, and discard its campaign."""
        return self.sync(self._off_loop, self._shut_down)

    def close(self, timeout: float | None = None) -> Any:
        return self.sync(self._close, callback_timeout=timeout)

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
        return self._get_ready().__await__()

    def __del__(self, _warn: Any = None) -> None:
        """Dropping a handle is no leak."""

    # The connection

    @property
    def _linked(self) -> Link:
        if self._link is None:
            raise JobqueueError("Await the cluster first.")
        return self._link

    def _attach(self, *, may_retry: bool = True) -> None:
        self._found = found = self._find()
        self.name = found.name
        self._resources = resources = contextlib.ExitStack()
        weakref.finalize(self, resources.close).atexit = False
        if found.tunnel:
            resources.callback(found.tunnel.close)
            resources.enter_context(keys_for(found.address, found.security))
        if found.security.require_encryption:
            protect_this_process(Features(functools.partial(logs.tell_user, logging.WARNING)))
        link = Link(found.name, found.address, found.security)
        try:
            self._result(link.open(), _ANSWER_TIMEOUT)
        except (OSError, JobqueueError) as error:
            resources.close()
            if isinstance(error, JobqueueError):
                raise
            # An owner that has just been killed holds its port and its lock for a moment longer.
            if may_retry and found.place and not found.place.is_running():
                return self._attach(may_retry=False)
            cause = (found.tunnel and found.tunnel.complaint) or error
            raise JobqueueError(f"The cluster {found.name!r} does not answer: {cause}") from error
        self._link, self.security = link, found.security
        keys = found.security.get_connection_args("client")
        self.scheduler_comm = rpc(found.address, connection_args=keys, timeout=CONNECT_TIMEOUT)
        weakref.finalize(self, _hang_up, link).atexit = False
        if report := self._report_if_at_hand():
            self._report_id = report.id

    def _report_if_at_hand(self) -> ClusterReport | None:
        try:
            report, _ = self._result(self._linked.call("report"), _REPORT_TIMEOUT)
        except JobqueueError:
            return None
        return cast("ClusterReport", report)

    async def _get_ready(self) -> RunningCluster:
        """Each new `Client` awaits this."""
        if self._link is None:
            self._attaching = self._attaching or asyncio.ensure_future(self._off_loop(self._attach))
            await asyncio.shield(self._attaching)
        if self._found.place and not self._sends_import_path:
            self._sends_import_path = True
            await asyncio.wrap_future(in_background(_send_import_path(self._linked)))
        return self

    async def _close(self) -> None:
        await self._off_loop(self._leave)

    def _leave(self) -> None:
        if self._link and self.shutdown_on_close and not self._link.why_closed:
            self._shut_down()
        elif self._link:
            self._disconnect()

    def _shut_down(self) -> None:
        link = self._linked
        if report := self._report_if_at_hand():
            self._last_report = dataclasses.replace(report, state="closed")
        link.expect_end()
        try:
            if not self._found.place or stop_through_files(self._found.place) is None:
                self._result(link.end_cluster(), STOP_TIMEOUT)
        finally:
            self._disconnect()

    def _disconnect(self) -> None:
        _hang_up(self._linked).result()
        self.loop.add_callback(self._stop_callbacks)  # type: ignore[union-attr]
        self._resources.close()

    async def _stop_callbacks(self) -> None:
        for callback in self.periodic_callbacks.values():
            callback.stop()
        if self.scheduler_comm:
            await self.scheduler_comm.close_rpc()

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
        await self._await_call("wait_for_workers", n_workers, timeout)

    # Views

    @property
    def dashboard_link(self) -> str:
        if self._link is None:
            return ""
        host, port = self._link.greeting["dashboard"]
        is_here = self._host == socket.gethostname()
        if self._found.tunnel or not (is_here or host in EVERYWHERE):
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
        if self.status is not Status.running:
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

    def _pool_scaling(self) -> dict[str, bool]:
        return dict(self._call("pool_scaling")) if self.status is Status.running else {}


def handle_on_detached(options: UserOptions, keywords: Mapping[str, Any]) -> RunningCluster:
    """It starts the cluster that these options describe, unless that runs."""
    return RunningCluster(
        functools.partial(finding.by_options, options),
        shutdown_on_close=False,
        asynchronous=bool(keywords.get("asynchronous")),
        loop=keywords.get("loop"),
    )


def _hang_up(link: Link) -> Future[None]:
    return in_background(link.close("This handle is closed."))


async def _send_import_path(link: Link) -> None:
    """Now, and whenever it changes. A detached cluster has to import what its clients send."""

    async def send(path: list[str]) -> list[str]:
        await link.call("add_import_path", sys.executable, path)
        return path

    async def follow(sent: list[str]) -> None:
        while True:
            await asyncio.sleep(_PATH_INTERVAL)
            with contextlib.suppress(OSError, JobqueueError):  # No working directory, or no link.
                if (path := import_path()) != sent:
                    sent = await send(path)

    link.while_open(follow(await send(import_path())))


async def discover() -> AsyncIterator[tuple[str, type[RunningCluster]]]:
    """dask-ctl's entry point."""
    for _, facts in finding.not_dead():
        yield facts["name"], RunningCluster
