"""The cluster that users hold."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Awaitable, Iterable
from typing import Any, cast

from dask.utils import parse_timedelta
from distributed import Scheduler
from distributed.deploy.adaptive import Adaptive
from distributed.exceptions import WorkerStartTimeoutError

from jobqueue_core.batch.gather import draw_up_pools
from jobqueue_core.cluster import display
from jobqueue_core.cluster.adaptive import JobAdaptive, adaptive_class, checked_options
from jobqueue_core.cluster.amounts import UNITS
from jobqueue_core.cluster.base import HostedCluster
from jobqueue_core.cluster.driver import Surroundings, now
from jobqueue_core.cluster.network import advertised, scheduler_keywords
from jobqueue_core.cluster.overruns import Overruns
from jobqueue_core.cluster.pool import Pool
from jobqueue_core.cluster.recall import Recall
from jobqueue_core.cluster.security import choose_security, shield_connections
from jobqueue_core.cluster.waiting import Waiting
from jobqueue_core.cluster.workload import Workload
from jobqueue_core.errors import ConfigError, JobqueueError, suggest
from jobqueue_core.fleet.roster import STAFFED, WANTED
from jobqueue_core.model import JobRecord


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
        blueprints = draw_up_pools(scheduler, options)
        self._pools = [Pool(name, each, self._close_at_exit) for name, each in blueprints.items()]
        first = self._pools[0].blueprint
        self._settings = settings = first.settings.cluster
        self.security, protocol = choose_security(settings)
        keywords = scheduler_keywords(first.settings)
        keywords |= {"security": self.security, "protocol": protocol}
        self._waiting: Waiting | None = None
        self._supports_scaling = len(self._pools) == 1  # Dask's widget cannot name a pool.
        super().__init__(settings.name or first.cluster_id, asynchronous=asynchronous, loop=loop)
        self._launch(
            lambda: (settings.scheduler_cls or Scheduler)(**keywords), settings.silence_logs
        )

    def scale(
        self,
        n: int | None = None,
        jobs: int | None = None,
        memory: str | int | None = None,
        cores: int | None = None,
        *,
        pool: str | None = None,
    ) -> Any:
        """Ask for ``n`` workers, or for that many ``jobs``, ``cores`` or bytes of ``memory``.

        It rounds up to whole jobs, returns at once, and ends any adapting of that ``pool``.
        """
        given = dict(zip(UNITS, (n, jobs, cores, memory), strict=True))
        amounts = {unit: amount for unit, amount in given.items() if amount is not None}
        if not amounts:
            raise ConfigError("Say how far to scale: scale(n), or jobs=, cores= or memory=.")
        chosen = self._pool(pool)
        target = chosen.amounts.at_least(amounts)

        def change() -> None:
            chosen.stop_adapting()
            chosen.fleet.try_afresh()
            chosen.aim_at(target)

        return self._on_loop(change)

    def scale_down(self, workers: Iterable[str]) -> Awaitable[None] | None:
        """Give up the jobs of these workers, by name, after moving their results."""
        names = set(map(str, workers))

        def change() -> None:
            for pool in self._pools:
                jobs = pool.fleet.roster.having(*STAFFED)
                pool.fleet.retire([job for job in jobs if names.intersection(job.workers)], now())

        return self._on_loop(change)

    def adapt(
        self,
        Adaptive: type[Adaptive] = Adaptive,  # noqa: N803
        *,
        pool: str | None = None,
        **options: Any,
    ) -> Adaptive:
        """Scale a ``pool`` with the load, in whole jobs.

        Bound it by ``minimum`` and ``maximum`` workers, or by ``minimum_jobs``, ``maximum_jobs``,
        ``minimum_cores`` and so on. A maximum is never exceeded. Bounds and options that an
        earlier call gave still hold. The rest are those of `distributed.deploy.Adaptive`.
        """
        chosen, kind = self._pool(pool), adaptive_class(Adaptive)
        options = checked_options(chosen, options, stock=kind is JobAdaptive)

        def change() -> None:
            chosen.stop_adapting()
            chosen.fleet.try_afresh()
            self._adaptive = chosen.adaptive = kind(self, pool=chosen, pools=self._pools, **options)
            chosen.adapt_options = options

        self._on_loop(change)
        return cast("JobAdaptive", chosen.adaptive)

    @property
    def jobs(self) -> list[JobRecord]:
        """The jobs that were accepted, oldest first: all live ones, and the last 1,000 to end."""
        records = (job for pool in self._pools for job in pool.records)
        return sorted(records, key=lambda job: job.submitted_at)

    @property
    def n_workers(self) -> int:
        """How many workers it aims at, such as all that fit an allocation."""
        return sum(pool.fleet.target * pool.shape.workers for pool in self._pools)

    @property
    def job_header(self) -> str:
        """The directives of one job, of the first pool."""
        blueprint = self._pools[0].blueprint
        return "\n".join(blueprint.header(blueprint.job()))

    def job_script(self, pool: str | None = None) -> str:
        """The script of one job as it would be submitted, after any description of it."""
        chosen = self._pool(pool) if pool else self._pools[0]
        return chosen.blueprint.shown(chosen.contact)

    @property
    def requested(self) -> set[str]:
        """A name for each worker that queued and running jobs have or will have."""
        return {
            f"{job.key}-{number}" if pool.shape.workers > 1 else job.key
            for pool in self._pools
            for job in pool.fleet.roster.having(*WANTED)
            for number in range(pool.shape.workers)
        }

    @property
    def plan(self) -> set[str]:
        return self.requested

    def __repr__(self) -> str:
        if not hasattr(self, "status"):
            return f"<{type(self).__name__} that was never started>"
        staffed = sum(pool.fleet.roster.count(*STAFFED) for pool in self._pools)
        jobs = f"jobs={staffed}/{sum(pool.fleet.target for pool in self._pools)}"
        text: str = super().__repr__()  # type: ignore[no-untyped-call]
        return text.replace(", workers=", f", {jobs}, workers=", 1)

    def _repr_html_(self, cluster_status: str | None = None) -> str:
        return self._summary_html(cluster_status) + display.render(self._pools, "pools", "jobs")

    def _scaling_status(self) -> str:
        return display.render(self._pools, "pools")

    def _pool(self, name: str | None) -> Pool:
        pools = {pool.name: pool for pool in self._pools}
        if name is None and len(pools) == 1:
            return self._pools[0]
        if name not in pools:
            hint = suggest(str(name), pools)
            raise ConfigError(f"Say which pool, with pool=: {', '.join(pools)}.{hint}")
        return pools[name]

    async def _wait_for_workers(
        self, n_workers: int = 0, timeout: float | str | None = None
    ) -> None:
        await self
        waiting, scheduler, seconds = self._waiting, self.scheduler, parse_timedelta(timeout)
        if waiting is None or scheduler is None:
            raise JobqueueError("The cluster is closed.")

        def count() -> int:
            # scheduler_info lags behind the scheduler, and is what callers read next.
            return min(len(scheduler.running), len(self.scheduler_info["workers"]))

        asked = waiting.foreign + sum(
            p.workers_asked(busy=bool(scheduler.tasks)) for p in self._pools
        )
        if n_workers > asked:
            message = f"Waiting for {n_workers} workers, but the cluster is asked for only {asked}."
            self._record(logging.WARNING, message)
        await waiting.until(count, n_workers, seconds)
        if seconds and count() < n_workers:
            self._record(logging.WARNING, f"The wait for workers timed out: {waiting.reasons()}.")
            raise WorkerStartTimeoutError(count(), n_workers, seconds)

    async def _start_jobs(self, scheduler: Scheduler) -> None:
        contact = self._settings.contact_address or scheduler.contact_address
        address = advertised(scheduler.address, contact)
        self._waiting = waiting = Waiting(self._pools, Workload(scheduler))
        around = Surroundings(
            log=self._record,
            recall=Recall(scheduler),
            overruns=Overruns(scheduler, functools.partial(self._record, logging.WARNING)),
            somebody_waits=lambda: waiting.waiters > 0,
            results_have_a_future=lambda: any(pool.fleet.target for pool in self._pools),
            stepped=waiting.fail_hopeless_tasks,
            scheduler_closed=self._begin_closing,
        )
        await shield_connections(scheduler)
        for pool in self._pools:
            await pool.start(self.name, address, self.security, scheduler, around)
        scheduler.handlers["jobqueue_scale"] = self._scale_from_afar
        prefix = self._settings.scheduler_options.get("http_prefix") or ""
        display.add_page(scheduler, prefix, self.name, self._pools)

    async def _scale_from_afar(self, amounts: dict[str, Any]) -> None:
        self.scale(**amounts)

    async def _end_jobs(self) -> None:
        for pool in self._pools:
            pool.stop_adapting()
        await asyncio.gather(*(pool.end(self._record) for pool in self._pools))
