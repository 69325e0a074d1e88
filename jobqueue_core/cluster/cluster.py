"""The cluster that users hold: its methods, its start and its close."""

# Cluster has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
import warnings
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from typing import Any, cast

import distributed.core
from dask.utils import parse_timedelta
from distributed import Scheduler
from distributed.comm.addressing import get_address_host
from distributed.core import Status, rpc
from distributed.deploy.adaptive import Adaptive
from distributed.exceptions import WorkerStartTimeoutError
from distributed.security import Security
from distributed.utils import LoopRunner, format_dashboard_link

from jobqueue_core import logs
from jobqueue_core.batch.configure import new_pool_id
from jobqueue_core.cluster import display, forgotten, group
from jobqueue_core.cluster.adapt_options import checked_order
from jobqueue_core.cluster.adaptive import JobAdaptive, adaptive_class
from jobqueue_core.cluster.amounts import UNITS
from jobqueue_core.cluster.pool import Pool
from jobqueue_core.cluster.setup import set_up
from jobqueue_core.cluster.wiring import Wiring
from jobqueue_core.costs import ClusterReport
from jobqueue_core.dask_features import Feature, Features
from jobqueue_core.detached import CampaignHooks, Served, Service
from jobqueue_core.errors import BudgetError, ConfigError, JobqueueError
from jobqueue_core.host.clock import now
from jobqueue_core.host.executor import Done
from jobqueue_core.model import JobRecord
from jobqueue_core.security import guard_dashboard, guard_workers, is_from_this_user
from jobqueue_core.tasks import clients_have_heard
from jobqueue_core.views.dashboard import EVERYWHERE, add_jobs_page, dashboard_socket
from jobqueue_core.views.notebook import ClusterWithTables
from jobqueue_core.views.status import ClusterStatus, JobList

_CLUSTER = "distributed.deploy.cluster:Cluster"
LIVE_INFO = Feature(
    "cluster.scheduler_info is not kept up to date",
    {
        f"{_CLUSTER}._start": "Subscribes to the coming and going of workers.",
        f"{_CLUSTER}._close": "Ends that, and is what `async with` calls.",
        f"{_CLUSTER}._update_worker_status": "Overridden: a KeyError would end the subscription.",
        "cluster:_watch_worker_status_comm": "Closed before the Dask scheduler, or it complains.",
    },
)
CLUSTER_LOG = Feature(
    "cluster.get_logs() lacks the cluster's own messages",
    {"cluster:_cluster_manager_logs": "The list that get_logs() reads."},
)
ERRORS_IN_WAITS = Feature(
    "wait_for_workers() cannot say why no worker comes",
    {f"{_CLUSTER}._wait_for_workers": "Overridden, to raise the reason for a stop."},
)
FREEING = Feature(
    "a closed cluster may stay in memory",
    {
        "distributed.core:_expects_comm.cache_clear": "Caches the Dask scheduler's methods.",
        "distributed.core:has_keyword.cache_clear": "So does this.",
    },
)

# A new Scheduler imports its dashboard, which another thread must not see half imported.
_ONE_AT_A_TIME = threading.Lock()


class JobqueueCluster(ClusterWithTables):
    """A Dask cluster whose workers run as batch jobs. See `make_cluster`."""

    scheduler: Scheduler | None = None

    def __init__(
        self,
        scheduler: str | None = None,
        /,
        *,
        asynchronous: bool = False,
        loop: Any = None,
        _campaign: CampaignHooks | None = None,
        **options: Any,
    ) -> None:
        first_id, self._campaign = new_pool_id(), _campaign
        self._setup = set_up(
            scheduler, options, first_id, self._close_at_exit, on_event_loop=asynchronous
        )
        forgotten.warn_of_others(stacklevel=3)
        self._early_orders: list[Callable[[], object]] = []
        """Calls of `scale` that came while the set-up still ran its commands."""
        self._wiring: Wiring | None = None
        self._starting: asyncio.Future[None] | None = None
        self._closing: asyncio.Future[None] | None = None
        self._closing_steps = contextlib.AsyncExitStack()
        """Each part adds its own as it starts. All run, in reverse, whatever fails."""
        self._cluster_log = logs.ClusterLog()
        self._follows_workers = False
        self._dashboard = "", 0
        self._runner = None if asynchronous else LoopRunner(loop=loop)
        if self._runner:
            self._runner.start()
            loop = self._runner.loop
        name = str(options.get("name") or first_id)
        super().__init__(asynchronous=asynchronous, loop=loop, name=name, quiet=True)
        self._asynchronous = asynchronous
        if not asynchronous and not self.asynchronous:  # Otherwise the caller awaits the start.
            try:
                self.sync(self._started)
            except BaseException:
                self.close()
                raise

    def scale(
        self,
        n: int | None = None,
        jobs: int | None = None,
        memory: str | int | None = None,
        cores: int | None = None,
        *,
        pool: group.PoolNames = None,
    ) -> Any:
        """Ask for ``n`` workers, or for that many ``jobs``, ``cores`` or bytes of ``memory``.

        It rounds up to whole jobs, returns at once, and ends any adapting of that ``pool``. A list
        of pools shares one target. They are asked in order, and the jobs that start first are kept.
        """
        given = dict(zip(UNITS, (n, jobs, cores, memory), strict=True))
        amounts = {unit: amount for unit, amount in given.items() if amount is not None}
        if not amounts:
            raise ConfigError("Say how far to scale: scale(n), or jobs=, cores= or memory=.")
        if not self._setup.done():
            order = functools.partial(self.scale, n, jobs, memory, cores, pool=pool)
            return self._on_loop(lambda: self._early_orders.append(order))
        chosen = group.named(self._pools, pool)
        members = group.members_to_scale(chosen, amounts)

        def change() -> None:
            self._obey_early_orders()
            if len(chosen) > 1:
                group.share_target(chosen, members, adapts=False)
                chosen[0].amounts_of_group = amounts
            else:
                chosen[0].take_new_order()
                chosen[0].aim_at(chosen[0].amounts.at_least(amounts))

        return self._on_loop(change)

    def scale_down(self, workers: Iterable[str]) -> Awaitable[None] | None:
        """Give up the jobs of these workers, by name, after moving their results."""
        names = set(map(str, workers))

        def change() -> None:
            for pool in self._pools:
                if not pool.adaptive and any(names & set(job.workers) for job in pool.fleet.jobs()):
                    pool.leave_group()  # A shared target would replace them.
                pool.fleet.retire(names, now())

        return self._on_loop(change)

    def adapt(
        self,
        Adaptive: type[Adaptive] = Adaptive,  # noqa: N803
        *,
        pool: group.PoolNames = None,
        **options: Any,
    ) -> Adaptive:
        """Scale a ``pool``, or a list of them as in `scale`, with the load, in whole jobs.

        Bound it by ``minimum`` and ``maximum`` workers, or by ``minimum_jobs``, ``maximum_jobs``,
        ``minimum_cores`` and so on. A maximum rounds down to whole jobs, but not below one.
        Bounds and options that an earlier call gave still hold. The other options are those of
        `distributed.deploy.Adaptive`.
        """
        chosen, kind = group.named(self._pools, pool), adaptive_class(Adaptive)
        order = checked_order(chosen, options, stock=kind is JobAdaptive)

        def change() -> None:
            self._obey_early_orders()
            if order.members:
                group.share_target(chosen, order.members, adapts=True)
            else:
                chosen[0].take_new_order()
            adaptive = kind(self, pool=chosen[0], pools=self._pools, **order.keywords)
            chosen[0].adapt_options[tuple(each.name for each in chosen)] = order.given
            for each in chosen:
                each.adaptive = adaptive
            self._adaptive = adaptive  # Dask's widget stops it before it scales.

        self._on_loop(change)
        return cast("JobAdaptive", chosen[0].adaptive)

    @functools.cached_property
    def security(self) -> Security:
        """The TLS settings that a client needs."""
        return self._setup.result().security

    @property
    def jobs(self) -> list[JobRecord]:
        """The jobs that were accepted, oldest first: all live ones, and the last 1,000 to end."""
        records = (job for pool in self._pools for job in pool.records)
        return JobList(sorted(records, key=lambda job: job.submitted_at))

    def report(self) -> ClusterReport:
        """What each pool has cost, how well it was used, and what to ask for next time."""
        return self._setup.result().bill.report(self.name)

    @property
    def max_core_hours(self) -> float | None:
        """The limit for all pools. If you raise it, tasks that failed for it run again."""
        return self._setup.result().bill.limit

    @max_core_hours.setter
    def max_core_hours(self, core_hours: float | None) -> None:
        self._on_loop(lambda: self._set_limit(core_hours))
        if not self.asynchronous:
            self.sync(clients_have_heard)

    @property
    def n_workers(self) -> int:
        """How many workers it aims at, such as all that fit an allocation."""
        return sum(pool.target * pool.shape.workers for pool in self._pools)

    @property
    def job_header(self) -> str:
        """The directives of one job, of the first pool."""
        template = self._pools[0].template
        return "\n".join(template.header(template.job_by_hand()))

    def job_script(self, pool: str | None = None) -> str:
        """The script of one job.

        If you submit it by hand, its workers join. That job is neither renewed nor cancelled.
        """
        chosen = self._pool(pool) if pool else self._pools[0]
        return chosen.template.shown_by_hand(chosen.contact)

    @property
    def requested(self) -> set[str]:
        """A name for each worker that queued and running jobs have or will have."""
        return {
            f"{job.key}-{number}" if pool.shape.workers > 1 else job.key
            for pool in self._pools
            for job in pool.fleet.jobs()
            if job.wanted
            for number in range(pool.shape.workers)
        }

    @property
    def plan(self) -> set[str]:
        """Those, and made-up names for the workers of jobs that are yet to be submitted."""
        names = self.requested
        asked = sum(pool.target * pool.shape.workers for pool in self._pools)
        return names | {f"planned-{number}" for number in range(asked - len(names))}

    @property
    def dashboard_link(self) -> str:
        """Where the dashboard is, in the form that ``distributed.dashboard.link`` sets."""
        host, port = self._dashboard
        if host in EVERYWHERE:
            host = get_address_host(self.scheduler_address)
        return str(format_dashboard_link(host, port)) if host else ""

    def close(self, timeout: float | None = None) -> Any:
        """End every job, and stop the Dask scheduler."""
        closed = super().close(timeout)
        if self._runner and not self.asynchronous:
            self._runner.stop()
        return closed

    def shutdown(self) -> Any:
        """The same as `close`, for a program that may also be given a detached cluster."""
        return self.close()

    def __setattr__(self, name: str, value: object) -> None:
        has_started = vars(self).get("_wiring") is not None
        if has_started and not hasattr(self, name) and self._pools[0].template.has_option(name):
            warnings.warn(
                f"Setting cluster.{name} changes no job. Pass {name}= when you make the cluster.",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        if not hasattr(self, "status") or not self._setup.done() or self._setup.exception():
            return f"<{type(self).__name__} that has not started>"
        summaries = [pool.fleet.summary() for pool in self._pools]
        working = sum(summary.jobs_with_workers for summary in summaries)
        target = sum(summary.target for summary in summaries)
        text: str = super().__repr__()
        return text.replace(", workers=", f", jobs={working}/{target}, workers=", 1)

    @property
    def _pools(self) -> list[Pool]:
        return self._setup.result().pools

    def _pool(self, name: str | None) -> Pool:
        return group.named(self._pools, name)[0]

    def _obey_early_orders(self) -> None:
        orders, self._early_orders = self._early_orders, []
        for order in orders:
            order()

    def _set_limit(self, core_hours: float | None) -> None:
        self._setup.result().bill.set_limit(core_hours)
        if self._wiring:
            self._wiring.tasks.workload.given_up.retry(BudgetError)
        for pool in self._pools:
            pool.wake()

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

    # Starting

    def __await__(self) -> Generator[Any, None, Any]:
        return self._started().__await__()

    async def _started(self) -> JobqueueCluster:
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
        self.status, steps = Status.starting, self._closing_steps
        setup = await asyncio.wrap_future(self._setup)
        self.name = setup.options.name or self.name
        self._obey_early_orders()
        with _ONE_AT_A_TIME, warnings.catch_warnings():
            if setup.options.silence_logs:
                steps.enter_context(logs.silenced(setup.options.silence_logs))
            # A second cluster moves its dashboard to a free port, and dashboard_link says which.
            warnings.filterwarnings("ignore", "Port 8787 is already in use")
            self.scheduler = scheduler = setup.make_scheduler()
        features = Features(self._cluster_log.warn, cluster=self, scheduler=scheduler)
        guard_dashboard(scheduler, features)
        self._follows_workers = features.has(LIVE_INFO)
        features.has(ERRORS_IN_WAITS)  # Dask would not call us, so warn now.
        if features.has(CLUSTER_LOG):
            self._cluster_manager_logs = self._cluster_log.lines
        if features.has(FREEING):
            steps.callback(distributed.core._expects_comm.cache_clear)
            steps.callback(distributed.core.has_keyword.cache_clear)  # type: ignore[attr-defined]
        after_scheduler = steps.enter_context(contextlib.ExitStack())
        steps.push_async_callback(self._close_scheduler, scheduler)
        await scheduler
        keys = self.security.get_connection_args("client")
        self.scheduler_comm = rpc(scheduler.address, connection_args=keys)
        self._dashboard = dashboard_socket(scheduler, features)
        wiring = Wiring(
            self.name, setup, scheduler, features, self._cluster_log.record, self._campaign
        )
        self._wiring = after_scheduler.enter_context(wiring)
        self._serve(scheduler, features, wiring)
        forgotten.opened(self.name, setup.pools, on_users_loop=self._runner is None)
        steps.push_async_callback(self._end_jobs)
        await guard_workers(scheduler, features)
        await wiring.start(self._begin_closing)
        if self._follows_workers:
            await super()._start()
        else:
            self.scheduler_info = scheduler.identity()
        self.status = Status.running

    def _serve(self, scheduler: Scheduler, features: Features, wiring: Wiring) -> None:
        """Answer handles and browsers."""
        pools, options = self._pools, self._setup.result().options

        def stop_adapting(names: group.PoolNames) -> None:
            for pool in group.named(pools, names):
                pool.stop_adapting()

        served = Served(
            cluster=self,
            options=options,
            log=self._cluster_log,
            dashboard=self._dashboard,
            folder=lambda: pools[0].template.folder.local,
            fleets=[pool.fleet for pool in pools],
            bill=self._setup.result().bill,
            workload=wiring.tasks.workload,
            lessons=wiring.tasks.lessons,
            somebody_waits=wiring.somebody_waits,
            features=features,
            lasting=wiring.results.lasting,
            targets=functools.partial(group.targets_of, pools),
            operations={"pool_scaling": self._pool_scaling, "stop_adapting": stop_adapting},
        )
        Service(scheduler, features, served)
        prefix = options.scheduler_options.get("http_prefix") or ""
        log_of = functools.partial(display.log_of, pools)
        with _ONE_AT_A_TIME:
            add_jobs_page(scheduler, features, prefix, self._jobs_page, log_of, is_from_this_user)

    # Closing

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
        try:
            await self._closing_steps.aclose()
        finally:
            self.status = Status.closed

    async def _end_jobs(self) -> None:
        for pool in self._pools:
            pool.stop_adapting()
        forgotten.closed(self._pools)
        try:
            await asyncio.gather(*(pool.end(self._cluster_log.record) for pool in self._pools))
        except Exception as error:
            Service.of(self).failure = repr(error)
            raise
        finally:
            await self._setup.result().bill.close(self.name)

    async def _close_scheduler(self, scheduler: Scheduler) -> None:
        async with contextlib.AsyncExitStack() as steps:
            if self._follows_workers:
                steps.push_async_callback(super()._close)
            elif self.scheduler_comm:
                steps.push_async_callback(self.scheduler_comm.close_rpc)
            steps.push_async_callback(scheduler.close)
            if self._follows_workers and self._watch_worker_status_comm:
                await self._watch_worker_status_comm.close()

    def _close_at_exit(self) -> bool:
        """Close in the ordinary way, unless the event loop has already stopped."""
        loop: Any = None if self._asynchronous else self.loop  # Dask's raises with no loop.
        if not (loop and loop.asyncio_loop.is_running()):
            return False
        self.close()
        return True

    # Waiting and views

    async def _wait_for_workers(
        self, n_workers: int = 0, timeout: float | str | None = None
    ) -> None:
        await self
        if self._wiring is None:
            raise JobqueueError("The cluster is closed.")
        waiting, seconds = self._wiring.waiting, parse_timedelta(timeout)
        await waiting.until(self._workers_ready, n_workers, seconds)
        if seconds and self._workers_ready() < n_workers:
            self._cluster_log.warn(f"The wait for workers timed out: {waiting.reasons()}.")
            raise WorkerStartTimeoutError(self._workers_ready(), n_workers, seconds)

    def _workers_ready(self) -> int:
        """``scheduler_info`` lags behind the Dask scheduler, and is what callers read next."""
        running = len(self.scheduler.running) if self.scheduler else 0
        return (
            min(running, len(self.scheduler_info["workers"])) if self._follows_workers else running
        )

    def _update_worker_status(self, op: str, msg: Any) -> None:
        with contextlib.suppress(KeyError):
            super()._update_worker_status(op, msg)

    def _tables_html(self, *, with_jobs: bool, dashboard_link: str = "") -> str:
        """A handle may reach the dashboard by a link of its own."""
        return self._status_now(dashboard_link).tables(with_jobs=with_jobs)

    def _jobs_page(self, menu: Sequence[str]) -> str:
        return self._status_now().page(self.report(), menu)

    def _status_now(self, dashboard_link: str = "") -> ClusterStatus:
        dashboard = (dashboard_link or self.dashboard_link).removesuffix("/status").rstrip("/")
        parked = self._wiring.results.parked if self._wiring else (0, 0)
        bill = self._setup.result().bill
        return display.status_of(self.name, self._pools, bill, parked, dashboard)

    def _pool_scaling(self) -> dict[str, bool]:
        return {pool.name: bool(pool.target or pool.adaptive) for pool in self._pools}
