"""The cluster that users hold."""

from __future__ import annotations

import asyncio
import functools
import warnings
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, cast

from dask.utils import parse_timedelta
from distributed import Scheduler
from distributed.deploy.adaptive import Adaptive
from distributed.exceptions import WorkerStartTimeoutError
from distributed.security import Security

from jobqueue_core import dask_features as features
from jobqueue_core import logs
from jobqueue_core.batch.configure import new_pool_id
from jobqueue_core.batch.explain import Evidence
from jobqueue_core.cluster import display, forgotten, group
from jobqueue_core.cluster.adapt_options import checked_order
from jobqueue_core.cluster.adaptive import JobAdaptive, adaptive_class
from jobqueue_core.cluster.amounts import UNITS
from jobqueue_core.cluster.context import ClusterContext
from jobqueue_core.cluster.hosted import HostedCluster, clients_have_heard
from jobqueue_core.cluster.network import advertised
from jobqueue_core.cluster.pool import Pool
from jobqueue_core.cluster.setup import set_up
from jobqueue_core.cluster.waiting import Waiting
from jobqueue_core.costs.report import ClusterReport
from jobqueue_core.detached import operations
from jobqueue_core.errors import ConfigError, JobqueueError
from jobqueue_core.host.clock import now
from jobqueue_core.model import JobRecord
from jobqueue_core.on_nodes.import_path import ImportPath
from jobqueue_core.on_nodes.versions import check_joining_workers
from jobqueue_core.results.drainer import Drainer
from jobqueue_core.results.losses import Losses, is_not_about_a_loss
from jobqueue_core.results.park_store import ParkStore
from jobqueue_core.results.parking import Parking
from jobqueue_core.security import by_address
from jobqueue_core.tasks.blame import Blame
from jobqueue_core.tasks.deaths import Deaths
from jobqueue_core.tasks.progress import Progress
from jobqueue_core.tasks.walltimes import WalltimeRetries
from jobqueue_core.tasks.workload import Workload
from jobqueue_core.views.dashboard import add_jobs_page
from jobqueue_core.views.status import ClusterStatus, JobList


class JobqueueCluster(HostedCluster):
    """A Dask cluster whose workers run as batch jobs. See `make_cluster`."""

    def __init__(
        self,
        scheduler: str | None = None,
        /,
        *,
        asynchronous: bool = False,
        loop: Any = None,
        **options: Any,
    ) -> None:
        first_id = new_pool_id()
        self._setup = set_up(
            scheduler, options, first_id, self._close_at_exit, on_event_loop=asynchronous
        )
        self._early_orders: list[Callable[[], object]] = []
        """Calls of `scale` that came while the set-up still ran its commands."""
        self._waiting: Waiting | None = None
        self._parked: ParkStore | None = None
        forgotten.warn_of_others(stacklevel=3)
        name = str(options.get("name") or first_id)
        super().__init__(name, asynchronous=asynchronous, loop=loop)
        self._launch()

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
        of pools has one target, which is met by whichever start first, in order of preference.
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
        ``minimum_cores`` and so on. A maximum is never exceeded. Bounds and options that an
        earlier call gave still hold. The rest are those of `distributed.deploy.Adaptive`.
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
            self._tell_widget_of(adaptive)

        self._on_loop(change)
        return cast("JobAdaptive", chosen[0].adaptive)

    @functools.cached_property
    def security(self) -> Security:  # type: ignore[override]
        """The TLS settings that a client needs."""
        return self._setup.result().security

    @property
    def jobs(self) -> list[JobRecord]:
        """The jobs that were accepted, oldest first: all live ones, and the last 1,000 to end."""
        records = (job for pool in self._pools for job in pool.records)
        return JobList(sorted(records, key=lambda job: job.submitted_at))

    def report(self) -> ClusterReport:
        """What each pool has cost, how well it was used, and what to ask for next time."""
        return self._setup.result().accounting.report(self.name)

    @property
    def max_core_hours(self) -> float | None:
        """The limit for all pools. Raise it, and tasks that it failed go on."""
        return self._setup.result().budgeting.core_hours

    @max_core_hours.setter
    def max_core_hours(self, core_hours: float | None) -> None:
        self._on_loop(lambda: self._setup.result().budgeting.change(core_hours))
        if not self.asynchronous:
            self.sync(clients_have_heard)  # type: ignore[no-untyped-call]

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
        """The script of one job. Submit it by hand, and its workers join but are left alone."""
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
        """The same as `requested`."""
        return self.requested

    def __setattr__(self, name: str, value: object) -> None:
        has_started = vars(self).get("_waiting") is not None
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
        text: str = super().__repr__()  # type: ignore[no-untyped-call]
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

    # What HostedCluster leaves to us

    async def _scheduler_recipe(self) -> tuple[Callable[[], Scheduler], str | int]:
        setup = await asyncio.wrap_future(self._setup)
        self.name = setup.options.name or self.name
        self._obey_early_orders()
        return setup.make_scheduler, setup.options.silence_logs

    async def _start_jobs(self, scheduler: Scheduler) -> None:
        options, pools = self._setup.result().options, self._pools
        address = advertised(
            scheduler.address, options.contact_address or scheduler.contact_address
        )
        context = self._context_for(scheduler, address)
        await ImportPath(scheduler).start(self._features)
        self._serve_handles(functools.partial(operations.find, self))
        await self._setup.result().accounting.meter.install(scheduler, self._features)
        forgotten.opened(self.name, pools, on_users_loop=self._is_on_users_loop)
        for pool in pools:
            await pool.start(self.name, address, self.security, context)
        by_address.install_loader()
        if options.scheduler_options.get("scheduler_file"):
            self._cleanups.enter_context(by_address.keys_in_config(pools[0].template.folder.local))
        if any(pool.shape.processes > 1 for pool in pools):
            self._features.has(features.FAST_START)  # The nodes have no way to warn.
        prefix = options.scheduler_options.get("http_prefix") or ""
        log_of = functools.partial(display.log_of, pools)
        add_jobs_page(scheduler, self._features, prefix, self._jobs_page, log_of)

    def _context_for(self, scheduler: Scheduler, address: str) -> ClusterContext:
        pools, available, warn = self._pools, self._features, self._warn
        workload, losses = Workload(scheduler, available), Losses(scheduler, warn)
        limit = self._setup.result().options.park_limit
        self._parked = store = ParkStore(pools[0].template.park_folder, limit, warn)
        self._cleanups.callback(store.close)
        parking = Parking(scheduler, available, address, store, losses)
        drainer = Drainer(scheduler, available, parking, losses)
        for keep in (drainer.is_worth_logging, is_not_about_a_loss):
            self._cleanups.enter_context(logs.filtered("distributed.scheduler", keep))
        pool_ids = [pool.template.pool_id for pool in pools]
        blame = Blame(
            scheduler, available, workload, pool_ids, Deaths(scheduler, self._evidence_of)
        )
        check_joining_workers(scheduler, available, warn)
        self._waiting = waiting = Waiting(pools, workload, warn)

        def after_step() -> None:
            group.review_shares(pools)
            blame.review()
            losses.report()
            waiting.review()
            self._setup.result().accounting.review(self.name)

        return ClusterContext(
            scheduler=scheduler,
            features=available,
            workload=workload,
            drainer=drainer,
            parking=parking,
            blame=blame,
            retries=WalltimeRetries(scheduler, available, workload, warn),
            progress=Progress(scheduler, available),
            log=self._record,
            somebody_waits=lambda: waiting.waiters > 0,
            jobs_are_wanted=lambda: any(pool.target for pool in pools),
            before_step=functools.partial(self._setup.result().budgeting.review, self._record),
            after_step=after_step,
            close_cluster=self._begin_closing,
        )

    async def _evidence_of(self, key: str) -> Evidence:
        (driver,) = (p.driver for p in self._pools if key.startswith(p.template.pool_id))
        assert driver  # It has had workers.
        return await driver.evidence(key)

    async def _end_jobs(self) -> None:
        if self._waiting:  # Otherwise no pool was started.
            for pool in self._pools:
                pool.stop_adapting()
            forgotten.closed(self._pools)
            try:
                await asyncio.gather(*(pool.end(self._record) for pool in self._pools))
            finally:
                await self._setup.result().accounting.close(self.name)

    async def _await_workers(self, n_workers: int, timeout: float | str | None) -> None:
        await self
        waiting, seconds = self._waiting, parse_timedelta(timeout)
        if waiting is None:
            raise JobqueueError("The cluster is closed.")
        await waiting.until(self._workers_ready, n_workers, seconds)
        if seconds and self._workers_ready() < n_workers:
            self._warn(f"The wait for workers timed out: {waiting.reasons()}.")
            raise WorkerStartTimeoutError(self._workers_ready(), n_workers, seconds)

    def _tables_html(self, *, with_jobs: bool, dashboard_link: str = "") -> str:
        """A handle may reach the dashboard by a link of its own."""
        return self._status_now(dashboard_link).tables(with_jobs=with_jobs)

    def _jobs_page(self, menu: Sequence[str]) -> str:
        return self._status_now().page(self.report(), menu)

    def _status_now(self, dashboard_link: str = "") -> ClusterStatus:
        dashboard = (dashboard_link or self.dashboard_link).removesuffix("/status").rstrip("/")
        return display.status_of(self.name, self._pools, self._parked, dashboard)

    def _pool_names(self) -> list[str]:
        return [pool.name for pool in self._pools]
