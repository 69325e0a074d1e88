"""The cluster that users hold."""

from __future__ import annotations

import logging
import math
from collections.abc import Awaitable, Iterable
from typing import Any, cast

from dask.utils import parse_timedelta
from distributed import Scheduler
from distributed.deploy.adaptive import Adaptive
from distributed.exceptions import WorkerStartTimeoutError

from jobqueue_core.batch.detection import default_scheduler
from jobqueue_core.batch.gather import draw_up
from jobqueue_core.batch.script import Contact
from jobqueue_core.batch.sweep import PATIENCE
from jobqueue_core.cluster.adaptive import JobAdaptive
from jobqueue_core.cluster.amounts import UNITS, Amounts
from jobqueue_core.cluster.base import HostedCluster
from jobqueue_core.cluster.custody import Custody
from jobqueue_core.cluster.driver import Driver, now
from jobqueue_core.cluster.lane import Lane
from jobqueue_core.cluster.network import advertised, scheduler_keywords
from jobqueue_core.cluster.security import choose_security
from jobqueue_core.errors import ConfigError, JobqueueError, suggest
from jobqueue_core.fleet.fleet import Fleet
from jobqueue_core.fleet.records import record_of
from jobqueue_core.fleet.roster import STAFFED, WANTED
from jobqueue_core.model import JobRecord

_ADAPT_OPTIONS = ("interval", "wait_count", "target_duration", "worker_key")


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
        self._blueprint = blueprint = draw_up(scheduler or default_scheduler(), options)
        settings = blueprint.settings.cluster
        self.security, self._protocol = choose_security(settings)
        keywords = scheduler_keywords(blueprint.settings)
        keywords |= {"security": self.security, "protocol": self._protocol}
        self._shape, self._amounts = blueprint.shape, Amounts(blueprint)
        self._contact = Contact(f"{self._protocol}://scheduler-not-started")
        self._fleet = Fleet(blueprint.cluster_id, blueprint.policy)
        self._driver: Driver | None = None
        self._files: Lane | None = None
        self._custody = Custody(blueprint, self._close_at_exit)
        self._adapt_options: dict[str, Any] = {}
        self._aim_at(self._amounts.at_least({"workers": settings.n_workers}))
        super().__init__(
            settings.name or blueprint.cluster_id, asynchronous=asynchronous, loop=loop
        )
        self._launch(
            lambda: (settings.scheduler_cls or Scheduler)(**keywords), settings.silence_logs
        )

    def scale(
        self,
        n: int | None = None,
        jobs: int | None = None,
        memory: str | int | None = None,
        cores: int | None = None,
    ) -> Any:
        """Ask for ``n`` workers, or for that many ``jobs``, ``cores`` or bytes of ``memory``.

        It rounds up to whole jobs, returns at once, and ends any adapting.
        """
        given = dict(zip(UNITS, (n, jobs, cores, memory), strict=True))
        amounts = {unit: amount for unit, amount in given.items() if amount is not None}
        if not amounts:
            raise ConfigError("Say how far to scale: scale(n), or jobs=, cores= or memory=.")
        target = self._amounts.at_least(amounts)

        def change() -> None:
            self._stop_adapting()
            self._fleet.try_afresh()
            self._aim_at(target)

        return self._on_loop(change)

    def scale_down(self, workers: Iterable[str]) -> Awaitable[None] | None:
        """Give up the jobs of these workers, by name, after moving their results."""
        names = set(map(str, workers))

        def change() -> None:
            jobs = self._fleet.roster.having(*STAFFED)
            self._fleet.retire([job for job in jobs if names.intersection(job.workers)], now())
            self._aim_at(self._fleet.target)

        return self._on_loop(change)

    def adapt(self, Adaptive: type[Adaptive] = Adaptive, **options: Any) -> Adaptive:  # noqa: N803
        """Scale with the load, in whole jobs.

        Bound it by ``minimum`` and ``maximum`` workers, or by ``minimum_jobs``, ``maximum_jobs``,
        ``minimum_cores`` and so on. A maximum is never exceeded. Bounds and options that an
        earlier call gave still hold. The rest are those of `distributed.deploy.Adaptive`.
        """
        per_job = self._shape.processes
        least, most = (_take_bounds(options, side) for side in ("minimum", "maximum"))
        stock = issubclass(JobAdaptive, Adaptive)
        for name in options:
            # Dask's class swallows any keyword, and a misspelt maximum would be no maximum.
            if name not in _ADAPT_OPTIONS and (stock or name.startswith(("min", "max"))):
                known = [
                    *_ADAPT_OPTIONS,
                    *_bounds("minimum").values(),
                    *_bounds("maximum").values(),
                ]
                raise ConfigError(f"adapt() has no option {name!r}.{suggest(name, known)}")
        options = self._adapt_options | options
        if least:
            options["minimum"] = self._amounts.at_least(least) * per_job
        if most:
            options["maximum"] = self._amounts.at_most(most) * per_job
        if options.get("minimum", 0) > options.get("maximum", math.inf):
            raise ConfigError(
                f"In whole jobs of {per_job} workers, the minimum ({options['minimum']} workers) "
                f"is above the maximum ({options['maximum']})."
            )
        # A user's subclass keeps its own estimate of the target, and still scales in whole jobs.
        bases = (JobAdaptive,) if stock else (Adaptive, JobAdaptive)
        kind = type(bases[0].__name__, bases, {})

        def change() -> None:
            self._stop_adapting()
            self._fleet.try_afresh()
            self._adaptive, self._adapt_options = kind(self, **options), options

        self._on_loop(change)
        return cast("JobAdaptive", self._adaptive)

    @property
    def jobs(self) -> list[JobRecord]:
        """The jobs that were accepted, oldest first: all live ones, and the last 1,000 to end."""
        log_path, walltime = self._blueprint.log_path, self._fleet.policy.walltime
        jobs = self._fleet.roster.everything()
        return [record_of(job, "default", log_path(job.key), walltime) for job in jobs]

    @property
    def job_header(self) -> str:
        """The directives of one job."""
        return "\n".join(self._blueprint.header(self._blueprint.job()))

    def job_script(self) -> str:
        """The script of one job as it would be submitted, after any description of it."""
        return self._blueprint.shown(self._contact)

    @property
    def requested(self) -> set[str]:
        """The names that the workers of queued and running jobs have or will have."""
        count = self._shape.processes
        suffixes = [f"-{process}" for process in range(count)] if count > 1 else [""]
        return {
            job.key + suffix for job in self._fleet.roster.having(*WANTED) for suffix in suffixes
        }

    @property
    def plan(self) -> set[str]:
        return self.requested

    def __repr__(self) -> str:
        if not hasattr(self, "status"):
            return f"<{type(self).__name__} that was never started>"
        jobs = f"jobs={self._fleet.roster.count(*STAFFED)}/{self._fleet.target}"
        text: str = super().__repr__()  # type: ignore[no-untyped-call]
        return text.replace(", workers=", f", {jobs}, workers=", 1)

    def _scaling_status(self) -> str:
        mode = "Adaptive" if self._adaptive and self._adaptive.periodic_callback else "Manual"
        target, staffed = self._fleet.target, self._fleet.roster.count(*STAFFED)
        workers = f"{len(self.scheduler_info['workers'])} / {target * self._shape.processes}"
        return f"Scaling mode: {mode}<br>Jobs: {staffed} / {target}<br>Workers: {workers}"

    def _aim_at(self, jobs: int) -> None:
        shrinks = jobs < self._fleet.target
        leave_first = self._driver.crew.least_busy_first() if self._driver and shrinks else ()
        overlap = self._blueprint.settings.lifetime.overlap
        self._fleet.scale(jobs, math.inf if overlap else jobs, leave_first)
        if self._driver:
            self._driver.wake()

    async def _wait_for_workers(
        self, n_workers: int = 0, timeout: float | str | None = None
    ) -> None:
        await self
        driver, seconds = self._driver, parse_timedelta(timeout)
        if driver is None:
            raise JobqueueError("The cluster is closed.")

        def count() -> int:
            # scheduler_info lags behind the scheduler, and is what callers read next.
            return min(driver.crew.running, len(self.scheduler_info["workers"]))

        self._warn_if_too_few(n_workers - driver.crew.foreign)
        await driver.wait_for(count, n_workers, seconds)
        if seconds and count() < n_workers:
            self._record(logging.WARNING, self._why_jobs_wait())
            raise WorkerStartTimeoutError(count(), n_workers, seconds)

    def _warn_if_too_few(self, workers: int) -> None:
        asked = self._fleet.target * self._shape.processes
        if self._adaptive and self._adaptive.periodic_callback:
            has_tasks = self.scheduler and self.scheduler.tasks
            asked = self._adaptive.maximum if has_tasks else max(asked, self._adaptive.minimum)
        if workers > asked:
            message = f"Waiting for {workers} workers, but the cluster is asked for only {asked}."
            self._record(logging.WARNING, message)

    def _why_jobs_wait(self) -> str:
        waiting = [job for job in self.jobs if not job.workers and not job.state.ended]
        reasons = sorted({f"{job.state} ({job.reason or 'no reason given'})" for job in waiting})
        return (
            f"The wait timed out with {len(waiting)} jobs lacking workers: {', '.join(reasons[:5])}"
        )

    async def _start_jobs(self, scheduler: Scheduler) -> None:
        contact = self._blueprint.settings.cluster.contact_address or scheduler.contact_address
        address = advertised(scheduler.address, contact)
        self._files = Lane("jobqueue files")
        desk = await self._files.run(
            self._custody.begin, self.name, address, self.security, self._protocol
        )
        self._contact = desk.contact
        scheduler.handlers["jobqueue_scale"] = self._scale_from_afar
        self._driver = Driver(
            self._fleet, desk, scheduler, self._files, self._record, self._begin_closing
        )

    async def _scale_from_afar(self, amounts: dict[str, Any]) -> None:
        self.scale(**amounts)

    async def _end_jobs(self) -> None:
        jobs_left = self._driver is not None
        try:
            if self._driver:
                jobs_left = not await self._driver.close()
        finally:
            if self._driver:
                await self._driver.stop()
            if self._files:
                await self._files.run(lambda: self._custody.end(jobs_left=jobs_left))
                self._files.close()
        if jobs_left:
            ids = " ".join(job.id for job in self._fleet.roster.jobs.values()) or "unconfirmed"
            self._record(
                logging.WARNING,
                f"Closed, but the scheduler has not confirmed the end of some jobs ({ids:.500}). A "
                f"background process goes on cancelling them for up to {PATIENCE // 3600} hours.",
            )


def _bounds(side: str) -> dict[str, str]:
    return {unit: side if unit == "workers" else f"{side}_{unit}" for unit in UNITS}


def _take_bounds(options: dict[str, Any], side: str) -> dict[str, Any]:
    taken = {unit: options.pop(name, None) for unit, name in _bounds(side).items()}
    return {unit: amount for unit, amount in taken.items() if amount is not None}
