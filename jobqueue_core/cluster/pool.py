"""One kind of job, with all that it takes to run a fleet of them. A cluster has one or more."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from distributed import Scheduler
from distributed.security import Security

from jobqueue_core.batch.blueprint import Blueprint
from jobqueue_core.batch.script import Contact
from jobqueue_core.batch.sweep import PATIENCE
from jobqueue_core.cluster.amounts import Amounts
from jobqueue_core.cluster.custody import Custody
from jobqueue_core.cluster.driver import Driver, Surroundings
from jobqueue_core.cluster.lane import Lane
from jobqueue_core.fleet.fleet import Fleet
from jobqueue_core.fleet.records import record_of
from jobqueue_core.model import JobRecord

if TYPE_CHECKING:
    from jobqueue_core.cluster.adaptive import JobAdaptive


class Pool:
    def __init__(
        self, name: str, blueprint: Blueprint, close_at_exit: Callable[[], object]
    ) -> None:
        self.name, self.blueprint, self.shape = name, blueprint, blueprint.shape
        self.fleet = Fleet(blueprint.cluster_id, blueprint.policy)
        self.amounts = Amounts(blueprint)
        self.contact = Contact()
        self.driver: Driver | None = None
        self.adaptive: JobAdaptive | None = None
        self.adapt_options: dict[str, Any] = {}
        self._custody = Custody(blueprint, close_at_exit)
        self._files: Lane | None = None
        self.aim_at(self.amounts.at_least({"workers": blueprint.settings.cluster.n_workers}))

    @property
    def records(self) -> list[JobRecord]:
        log_path, walltime = self.blueprint.log_path, self.fleet.policy.walltime
        jobs = self.fleet.roster.everything()
        return [record_of(job, self.name, log_path(job.key), walltime) for job in jobs]

    @property
    def reach(self) -> float:
        """The most jobs with workers that it can come to have, as things stand."""
        if self.adaptive and not self.fleet.health.trouble:
            return self.adaptive.ceiling
        return self.fleet.prospects

    def workers_asked(self, *, busy: bool) -> float:
        asked = self.fleet.target * self.shape.workers
        if self.adaptive:
            return self.adaptive.maximum if busy else max(asked, self.adaptive.minimum)
        return asked

    def aim_at(self, jobs: int) -> None:
        shrinks = jobs < self.fleet.target
        leave_first = self.driver.crew.least_busy_first() if self.driver and shrinks else ()
        overlap = self.blueprint.settings.lifetime.overlap
        self.fleet.scale(jobs, math.inf if overlap else jobs, leave_first)
        if self.driver:
            self.driver.wake()

    def stop_adapting(self) -> None:
        if self.adaptive:
            self.adaptive.stop()
        self.adaptive = None

    async def start(
        self,
        name: str,
        address: str,
        security: Security,
        scheduler: Scheduler,
        around: Surroundings,
    ) -> None:
        self._files = Lane("jobqueue files")
        protocol = address.partition("://")[0]
        desk = await self._files.run(self._custody.begin, name, address, security, protocol)
        self.contact = desk.contact
        self.driver = Driver(self.fleet, desk, scheduler, self._files, around)

    async def end(self, log: Callable[[int, str], None]) -> None:
        jobs_left = self.driver is not None
        try:
            if self.driver:
                jobs_left = not await self.driver.close()
        finally:
            if self.driver:
                await self.driver.stop()
            if self._files:
                await self._files.run(lambda: self._custody.end(jobs_left=jobs_left))
                self._files.close()
        if jobs_left:
            ids = " ".join(job.id for job in self.fleet.roster.jobs.values()) or "unconfirmed"
            log(
                logging.WARNING,
                f"Closed, but the scheduler has not confirmed the end of some jobs ({ids:.500}). A "
                f"background process goes on cancelling them for up to {PATIENCE // 3600} hours.",
            )
