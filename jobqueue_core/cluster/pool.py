"""One kind of job, with all that it takes to run a fleet of them. A cluster has one or more."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import logging
import math
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from distributed.deploy.adaptive import Adaptive
from distributed.security import Security

from jobqueue_core.batch.template import JobTemplate
from jobqueue_core.cluster.amounts import Amounts
from jobqueue_core.cluster.context import ClusterContext
from jobqueue_core.cluster.driver import Driver
from jobqueue_core.errors import JobqueueError
from jobqueue_core.fleet import MAX_JOBS, Fleet, Member, Nodes, SharedTarget
from jobqueue_core.host.clock import now
from jobqueue_core.host.executor import SerialExecutor
from jobqueue_core.jobscript.script import Contact
from jobqueue_core.jobscript.worker_config import worker_environment
from jobqueue_core.model import JobRecord
from jobqueue_core.on_nodes import write_programs
from jobqueue_core.recovery.guard import CleanupGuard
from jobqueue_core.recovery.orphans import WATCHDOG_HOURS
from jobqueue_core.recovery.recorded import RecordedClient
from jobqueue_core.security import write_keys

# Seconds that a close waits for its files to be removed. The watchdog takes over from there.
_TO_REMOVE_FILES = 5
_TO_READ_A_LOG = 10


class Pool:
    """A job template, the fleet of its jobs, and the driver that serves that fleet."""

    def __init__(
        self, name: str, template: JobTemplate, nodes: Nodes, close_at_exit: Callable[[], bool]
    ) -> None:
        self.name, self._template, self.shape = name, template, template.shape
        self._client: RecordedClient | None = None
        self.fleet = Fleet(template.pool_id, template.policy, nodes)
        self.amounts = Amounts(template)
        self.contact = Contact()
        self.driver: Driver | None = None
        self.adaptive: Adaptive | None = None
        self.adapt_options: dict[tuple[str, ...], dict[str, Any]] = {}
        """What ``adapt()`` was last given, for each list of pools that starts with this one."""
        self.group: Sequence[Pool] = [self]
        """The pools that have one target with it, in order of preference. See ``group.py``."""
        self.amounts_of_group: dict[str, Any] = {}
        """What ``scale()`` was last given for a list of pools that starts with this one."""
        self.shared: SharedTarget | None = None
        self.member: Member | None = None
        self._guard = CleanupGuard(template, close_at_exit)
        self._files: SerialExecutor | None = None
        self.aim_at(self.amounts.at_least({"workers": template.settings.cluster.n_workers}))

    @property
    def template(self) -> JobTemplate:
        """The client's is another once the private folder has moved."""
        return self._client.template if self._client else self._template

    @property
    def target(self) -> int:
        return self.fleet.summary().target

    @property
    def records(self) -> list[JobRecord]:
        log_path = self.template.log_path
        return [job.as_record(self.name, log_path(job.key)) for job in self.fleet.jobs()]

    @property
    def most_possible_jobs(self) -> int:
        """The most jobs with workers that it can come to have, as things stand."""
        summary = self.fleet.summary()
        if summary.stop_reason:
            return summary.viable_jobs
        if self.member:
            jobs = self.member.most if self.adaptive else math.ceil(self.member.least)
            return int(min(jobs, MAX_JOBS))
        return self.jobs_within(self.adaptive.maximum) if self.adaptive else summary.viable_jobs

    @property
    def can_be_asked(self) -> bool:
        """Whether a task that only it can run will get a worker."""
        # Under scale(), a list may have met its target with the jobs of other pools.
        is_asked = self.adaptive or not self.shared or self.target or self.fleet.summary().live_jobs
        return bool(is_asked and self.most_possible_jobs)

    @property
    def error(self) -> JobqueueError | None:
        return self.driver.error if self.driver else None

    @property
    def is_overdue(self) -> bool:
        return (self.shared or self.fleet).is_overdue(now())

    def jobs_within(self, workers: float) -> int:
        return int(min(workers / self.shape.workers, MAX_JOBS))

    def workers_asked(self, *, busy: bool) -> float:
        asked = self.target * self.shape.workers
        if self.adaptive and self is self.group[0]:
            return self.adaptive.maximum if busy else max(asked, self.adaptive.minimum)
        return asked

    def aim_at(self, jobs: int) -> None:
        shrinks = jobs < self.target
        leave_first = self.driver.workers.least_busy_first() if self.driver and shrinks else ()
        overlap = self.template.settings.lifetime.overlap
        self.fleet.scale(jobs, math.inf if overlap else jobs, leave_first)
        self.wake()

    def wake(self) -> None:
        if self.driver:
            self.driver.wake()

    def take_new_order(self, *, stay_in_group: bool = False) -> None:
        """Forget failures, and stop adapting. Pools that shared its target keep what runs."""
        self.stop_adapting()
        if not stay_in_group:
            self.leave_group()
        self.fleet.reset()

    def leave_group(self) -> None:
        if self.shared:
            for pool in self.group:
                pool.stop_adapting()
                pool.group, pool.shared, pool.member = [pool], None, None
                summary = pool.fleet.summary()
                pool.aim_at(max(summary.started_jobs, summary.jobs_with_workers))

    def stop_adapting(self) -> None:
        if self.adaptive:
            self.adaptive.stop()
        self.adaptive = None

    async def start(
        self, cluster_name: str, address: str, security: Security, context: ClusterContext
    ) -> None:
        self._files = SerialExecutor("jobqueue files")
        inputs = functools.partial(write_inputs, self.template, address, security)
        client = await self._files.run(
            self._guard.begin, cluster_name, address, inputs, context.scheduler.address
        )
        self._client, self.contact = client, client.contact
        self.driver = Driver(self.fleet, client, self._files, context)

    async def end_of_log(self, key: str) -> str | None:
        """None if that job has none, or its file system does not answer."""
        if not self._files:
            return None
        reading = self._files.run(self.template.folder.tail_of, self.template.log_path(key))
        try:
            found = await asyncio.wait_for(reading, _TO_READ_A_LOG)
        except asyncio.TimeoutError:
            return None
        return f"The end of {found[0]}:\n\n{found[1]}\n" if found else None

    async def end(self, log: Callable[[int, str], None]) -> None:
        try:
            if self.driver:
                await self.driver.close()
        finally:
            jobs_left = not self.fleet.summary().empty
            if self._files:
                ending = self._files.run(lambda: self._guard.end(jobs_left=jobs_left))
                try:
                    if not await asyncio.wait_for(ending, _TO_REMOVE_FILES):
                        words = f"Cannot remove {self.template.park_folder}. It is tried again for"
                        words += f" {WATCHDOG_HOURS} hours, and later by `jobqueue cleanup`."
                        log(logging.WARNING, words)
                except asyncio.TimeoutError:
                    self._guard.leave_to_watchdog()
                self._files.close()
        if jobs_left:
            ids = " ".join(job.id for job in self.fleet.jobs() if job.ended_at is None)
            log(
                logging.WARNING,
                "Closed, but the scheduler has not confirmed the end of some jobs "
                f"({ids or 'unconfirmed':.500}). A background process goes on cancelling them for "
                f"up to {WATCHDOG_HOURS} hours.",
            )


def write_inputs(template: JobTemplate, address: str, security: Security) -> Contact:
    """The files that a pool's workers read: keys, Dask settings and two small programs."""
    folder = template.folder.local
    write_programs(folder.inputs)
    contact = write_keys(folder, address, security)
    variables = worker_environment(template.settings, folder.inputs)
    environment = {name: shlex.quote(value) for name, value in variables.items()}
    return dataclasses.replace(contact, environment={**environment, **contact.environment})
