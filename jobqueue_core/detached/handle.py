"""The handle on a cluster that another process of the same user runs."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from jobqueue_core.cluster import forgotten
from jobqueue_core.cluster.cluster import JobqueueCluster
from jobqueue_core.cluster.group import PoolNames
from jobqueue_core.cluster.hosted import Done
from jobqueue_core.costs import store
from jobqueue_core.costs.report import ClusterReport
from jobqueue_core.detached import finding
from jobqueue_core.detached.finding import Found
from jobqueue_core.detached.link import Link, in_background
from jobqueue_core.detached.on_this_host import STOP_TIMEOUT
from jobqueue_core.detached.order import import_path
from jobqueue_core.detached.places import options_if_detached
from jobqueue_core.detached.remote import RemoteCluster
from jobqueue_core.errors import JobqueueError
from jobqueue_core.model import JobRecord
from jobqueue_core.security import by_address

# Seconds between two looks at sys.path.
_PATH_INTERVAL = 0.1
# A cluster that hangs must still be attached to, and stopped, soon.
_REPORT_TIMEOUT = 5


def _forwarded(member: Any) -> Any:
    """A method or property of `JobqueueCluster`, as one of the handle. It must not take long."""
    if isinstance(member, property):
        name = cast("Any", member.fget).__name__
        return property(lambda handle: handle._call(name), doc=member.__doc__)

    @functools.wraps(member)
    def method(handle: RunningCluster, /, *args: Any, **kwargs: Any) -> Any:
        return handle._call(member.__name__, *args, **kwargs)

    return method


@dataclass(frozen=True)
class Adapting:
    """What a handle's ``adapt()`` returns. The bounds are in workers."""

    minimum: float
    maximum: float
    stop: Callable[[], None] = field(repr=False)


class RunningCluster(RemoteCluster):
    """What `connect` returns, and `make_cluster` for a detached cluster.

    It has the methods and views of the cluster itself, and shows its warnings.
    """

    jobs: list[JobRecord] = _forwarded(JobqueueCluster.jobs)
    n_workers: int = _forwarded(JobqueueCluster.n_workers)
    job_header: str = _forwarded(JobqueueCluster.job_header)
    job_script = _forwarded(JobqueueCluster.job_script)
    requested: set[str] = _forwarded(JobqueueCluster.requested)
    plan: set[str] = _forwarded(JobqueueCluster.plan)

    def __init__(
        self,
        find: Callable[[], Found],
        *,
        shutdown_on_close: bool,
        asynchronous: bool = False,
        loop: Any = None,
    ) -> None:
        """``find`` may block for long. If ``asynchronous``, it runs when the handle is awaited."""
        super().__init__("", asynchronous=asynchronous, loop=loop)
        self.shutdown_on_close = shutdown_on_close
        self._find = find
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
        if self._linked.takes_calls:
            self._call("scale", n, **amounts)
        else:  # Every release has this.
            asking = self._linked.ask("jobqueue_scale", amounts={"n": n, **amounts})
            self._result(asking, STOP_TIMEOUT)
        return Done() if self.asynchronous else None

    def scale_down(self, workers: Any) -> Any:
        """Give up the jobs of these workers, by name, after moving their results."""
        self._call("scale_down", list(workers))
        return Done() if self.asynchronous else None

    @property
    def max_core_hours(self) -> float | None:
        """The limit for all pools. Raise it, and tasks that it failed go on."""
        return cast("float | None", self._call("max_core_hours"))

    @max_core_hours.setter
    def max_core_hours(self, core_hours: float | None) -> None:
        self._call("set_max_core_hours", core_hours)

    def adapt(self, *args: Any, pool: PoolNames = None, **options: Any) -> Adapting:  # type: ignore[override]
        """As `JobqueueCluster.adapt`. It goes on in the cluster's process when this one ends."""
        minimum, maximum = self._call("adapt", *args, pool=pool, **options)
        return Adapting(minimum, maximum, functools.partial(self._call, "stop_adapting", pool))

    def report(self) -> ClusterReport:
        """As `JobqueueCluster.report`, also once the cluster has ended.

        Through ``ssh``, it is then as it stood just before this handle's `shutdown`.
        """
        if self._linked.why_closed and self._report_id:
            with contextlib.suppress(JobqueueError):  # It had no job, or is behind ssh.
                return store.find(self._report_id)
        return self._last_report or cast("ClusterReport", self._call("report"))

    def shutdown(self) -> Any:
        """End the cluster and its jobs, for every process that uses it."""
        return self.sync(self._off_loop, self._shut_down)  # type: ignore[no-untyped-call]

    def _attach(self) -> None:
        self._found = found = self._find()
        self.name = found.name
        self._resources = resources = contextlib.ExitStack()
        weakref.finalize(self, resources.close).atexit = False
        if found.tunnel:
            resources.callback(found.tunnel.close)
            resources.enter_context(by_address.keys_for(found.address, found.security))
        try:
            self._open(found.address, found.security, is_tunnelled=bool(found.tunnel))
        except OSError as error:
            resources.close()
            cause = (found.tunnel and found.tunnel.complaint) or error
            raise JobqueueError(f"The cluster {found.name!r} does not answer: {cause}") from error
        if report := self._report_if_at_hand():
            self._report_id = report.id

    def _report_if_at_hand(self) -> ClusterReport | None:
        try:
            report, _ = self._result(self._linked.call("report"), _REPORT_TIMEOUT)
        except JobqueueError:
            return None
        return cast("ClusterReport", report)

    async def _get_ready(self) -> None:
        if self._link is None:
            self._attaching = self._attaching or asyncio.ensure_future(self._off_loop(self._attach))
            await asyncio.shield(self._attaching)
        if self._found.place and self._linked.takes_calls and not self._sends_import_path:
            self._sends_import_path = True
            await asyncio.wrap_future(in_background(_send_import_path(self._linked)))

    def _leave(self) -> None:
        if self._link and self.shutdown_on_close and not self._link.why_closed:
            self._shut_down()
        elif self._link:
            self._disconnect()
            self._resources.close()

    def _shut_down(self) -> None:
        link = self._linked
        if report := self._report_if_at_hand():
            self._last_report = dataclasses.replace(report, state="closed")
        link.expect_end()
        try:
            if self._found.place:
                self._found.place.stop()
            else:
                self._result(link.end_cluster(), STOP_TIMEOUT)
        finally:
            self._disconnect()
            self._resources.close()


def handle_if_detached(scheduler: str | None, keywords: Mapping[str, Any]) -> RunningCluster | None:
    """None for a cluster that is to run in this process."""
    options = options_if_detached(scheduler, keywords)
    if options is None:
        return None
    forgotten.warn_of_others(stacklevel=3)
    return RunningCluster(
        functools.partial(finding.by_options, options),
        shutdown_on_close=False,
        asynchronous=bool(keywords.get("asynchronous")),
        loop=keywords.get("loop"),
    )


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
