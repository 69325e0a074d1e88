"""What the tests of `LiveSuite` share: how to start a cluster here, and to look at its jobs."""

# Cluster has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import pytest

from jobqueue_core import (
    Command,
    Result,
    make_cluster,
)
from jobqueue_core.batch.client import BatchClient
from jobqueue_core.batch.configure import configure
from jobqueue_core.fleet import Rejected, status_of
from jobqueue_core.host import transport
from jobqueue_core.host.ssh import Ssh
from jobqueue_core.testing.bench import Bench
from jobqueue_core.testing.options import OptionTests

if TYPE_CHECKING:
    from jobqueue_core import JobqueueCluster

_Value = TypeVar("_Value")
Start = Callable[..., "JobqueueCluster"]


def wait_until(condition: Callable[[], _Value], timeout: float = 60) -> _Value:
    """The first true value of ``condition``. The test fails if none comes in time."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        if (now := time.monotonic()) > deadline:
            pytest.fail(f"The condition was still false after {timeout} s.")
        # One that runs a command is asked less often, so that it leaves the cores to the jobs.
        time.sleep(min(0.1 + 5 * (now - began), 1))


class LiveSite(OptionTests):
    """A scheduler that takes real jobs."""

    patience: ClassVar[float] = 120
    """Seconds that a job may take to start."""

    def in_queue(self, cluster: JobqueueCluster, job_ids: Sequence[str]) -> int:
        """How many of these jobs are alive. Override it to count without the plugin's help."""
        self._needs(cluster, "query_status")
        pool = cluster._pools[0]
        array_of = {job.id: job.array_id for job in pool.fleet.jobs()}
        asked = dict.fromkeys(array_of.get(job_id) or job_id for job_id in job_ids)
        statuses = BatchClient(pool.template).poll(list(asked))
        assert not isinstance(statuses, Rejected), statuses.message
        found = (status_of(statuses, job_id, array_of.get(job_id)) for job_id in job_ids)
        return sum(status is not None and not status.state.ended for status in found)

    @pytest.fixture
    def start(self) -> Iterator[Start]:
        clusters = []

        def start(**options: Any) -> JobqueueCluster:
            self._bench()  # It says what to set, if the plugin lacks an option.
            clusters.append(make_cluster(self.scheduler, **self._options(**options)))
            return clusters[-1]

        yield start
        for cluster in clusters:
            cluster.close()

    def _new_bench(self, options: Mapping[str, Any]) -> Bench:
        """With the site's real answers to the plugin's questions. It submits nothing."""
        host = options.get("submit_host")
        execute = Ssh(host).run if host else transport.run
        site = self._answers_of_the_site

        def run(command: Command, timeout: float) -> Result:
            if str(command) not in site:
                site[str(command)] = execute(command, timeout)
            return site[str(command)]

        configure(self.scheduler, options, run)
        return Bench(self.scheduler, site=site, **options)

    @functools.cached_property
    def _answers_of_the_site(self) -> dict[str, Result]:
        return {}

    def _options(self, **options: Any) -> dict[str, Any]:
        return {"poll_interval": 1, "dashboard_address": "127.0.0.1:0", **self.options, **options}

    def _with_workers(self, cluster: JobqueueCluster, workers: int) -> JobqueueCluster:
        cluster.scale(workers)
        cluster.wait_for_workers(workers, timeout=self.patience)
        wait_until(lambda: any(job.workers for job in cluster.jobs))
        return cluster

    def _alive(self, cluster: JobqueueCluster) -> int:
        return self.in_queue(cluster, [job.id for job in cluster.jobs])

    def _needs(self, cluster: JobqueueCluster, hook: str) -> None:
        if not cluster._pools[0].template.plugins.has(hook):
            pytest.skip(f"{self.scheduler} has no {hook} hook")
