"""Tests that hold for every scheduler, and submit real jobs to the one on the PATH."""

# Cluster has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import asyncio
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import psutil
import pytest

from jobqueue_core import (
    Command,
    ConfigError,
    JobFailedError,
    JobRecord,
    JobState,
    SubmitError,
    hookimpl,
    make_cluster,
)
from jobqueue_core.batch.client import BatchClient
from jobqueue_core.fleet import Cancel, Rejected, ids_in
from jobqueue_core.testing.granted import GrantTests
from jobqueue_core.testing.live_site import Start, wait_until

if TYPE_CHECKING:
    from jobqueue_core import JobqueueCluster

_OWNER = """
import json, sys, time
from jobqueue_core import make_cluster
cluster = make_cluster(sys.argv[1], **json.loads(sys.argv[2]))
cluster.scale(jobs=2)
while len(cluster.jobs) < 2:
    time.sleep(0.05)
print(json.dumps([job.id for job in cluster.jobs]), flush=True)
time.sleep(600)
"""


class LiveSuite(GrantTests):
    """Subclass it as ``TestSomething``, and set `scheduler`.

    Its `scheduler`, `options` and `cannot_ask_for` are as in `Conformance`.
    """

    hold: ClassVar[str | None] = None
    """A directive that submits a job on hold."""
    has_queues: ClassVar[bool] = True

    def test_three_jobs_compute_and_none_is_left(self, start: Start) -> None:
        import dask.array

        cluster = start(cores=2, memory="2GiB")
        cluster.scale(jobs=3)
        with cluster.get_client() as client:
            client.wait_for_workers(6, timeout=self.patience)
            assert dask.array.ones((400, 400), chunks=100).sum().compute() == 160_000
            workers = cluster.scheduler_info["workers"].values()
            assert [(w["nthreads"], w["memory_limit"]) for w in workers] == [(1, 2**30)] * 6
            assert [len(job.workers) for job in cluster.jobs] == [2, 2, 2]
        cluster.close()
        assert [(job.state, job.exit_code) for job in cluster.jobs] == [(JobState.COMPLETED, 0)] * 3
        assert all("Registered to" in job.log_path.read_text() for job in cluster.jobs)
        assert self._alive(cluster) == 0

    def test_the_default_job_is_one_core_and_not_the_whole_node(self, start: Start) -> None:
        cluster = self._with_workers(start(), 1)
        (worker,) = cluster.scheduler_info["workers"].values()
        assert worker["nthreads"] == 1
        assert 0 < worker["memory_limit"] <= psutil.virtual_memory().total
        assert worker["memory_limit"] < psutil.virtual_memory().total or os.cpu_count() == 1

    def test_scaling_down_keeps_results(self, start: Start) -> None:
        cluster = self._with_workers(start(), 2)
        with cluster.get_client() as client:
            # Scattered data cannot be computed again.
            futures = [client.scatter(w, workers=w) for w in cluster.scheduler_info["workers"]]
            expected = client.gather(futures)
            cluster.scale(jobs=1)
            (left,) = wait_until(lambda: _ended(cluster))
            assert (left.state, left.exit_code) == (JobState.COMPLETED, 0)
            assert client.gather(futures) == expected

    def test_adapting_follows_the_work_asynchronously(self) -> None:
        from distributed import Client

        async def session() -> JobqueueCluster:
            cluster = make_cluster(self.scheduler, **self._options(asynchronous=True))
            async with cluster:
                cluster.adapt(maximum_jobs=2, interval="100ms")
                async with Client(cluster, asynchronous=True) as client:
                    assert await client.submit(sum, client.map(abs, range(-9, 1))) == 45
                    while not all(job.state.ended for job in cluster.jobs):
                        await asyncio.sleep(0.1)
            return cluster

        cluster = asyncio.run(asyncio.wait_for(session(), 2 * self.patience))
        assert 1 <= len(cluster.jobs) <= 2
        assert self._alive(cluster) == 0

    def test_a_job_cancelled_from_outside_is_replaced(self, start: Start) -> None:
        cluster = self._with_workers(start(cores=2), 2)
        (victim,) = cluster.jobs
        assert BatchClient(cluster._pools[0].template).cancel(Cancel((victim.id,))) is None
        wait_until(lambda: any(j.workers for j in cluster.jobs[1:]), self.patience)
        assert cluster.jobs[0].state is JobState.CANCELLED
        said = rf"Job {re.escape(victim.id)}( on \S+)? was cancelled"
        assert re.search(said, cluster.get_logs()["Cluster"])

    def test_a_failing_prologue_is_raised_with_its_log(self, start: Start) -> None:
        cluster = start(job_script_prologue=["echo no such module >&2", "exit 3"])
        cluster.scale(jobs=1)
        with pytest.raises(JobFailedError, match=r"(?s)exit code 3.*no such module"):
            cluster.wait_for_workers(1, timeout=3 * self.patience)
        # A job that was sent to look for another node is cancelled if there is none.
        ran = [job for job in cluster.jobs if job.state is not JobState.CANCELLED]
        assert [job.exit_code for job in ran] == [3, 3, 3]

    def test_a_refusal_is_raised_in_the_schedulers_words(self, start: Start) -> None:
        if not self.has_queues:
            pytest.skip(f"{self.scheduler} has no queues")
        cluster = start(queue="nosuchqueue")
        cluster.scale(jobs=2)
        with pytest.raises(SubmitError, match=r"(?is)exited with \d+: .*(queue|partition)"):
            cluster.wait_for_workers(1, timeout=self.patience)
        assert cluster.jobs == []

    def test_held_jobs_are_reported_and_cancelled_singly(self, start: Start) -> None:
        if not self.hold:
            pytest.skip(f"no way to hold a {self.scheduler} job was given")
        cluster = start(job_extra_directives=[self.hold])
        self._needs(cluster, "query_status")
        cluster.scale(jobs=5)
        with pytest.raises(JobFailedError, match="held"):
            cluster.wait_for_workers(1, timeout=self.patience)
        wait_until(lambda: [job.state for job in cluster.jobs] == [JobState.HELD] * 5)
        for jobs in (3, 2):
            cluster.scale(jobs=jobs)
            wait_until(lambda: len(_ended(cluster)) == 5 - jobs == 5 - self._alive(cluster))  # noqa: B023
        cluster.close()
        assert self._alive(cluster) == 0

    def test_a_submit_that_never_answers_is_found_by_its_tag(self, start: Start) -> None:
        cluster = start(plugins=[_SilentSubmit()], command_timeout=5)
        self._needs(cluster, "find_submission")
        self._with_workers(cluster, 1)
        assert self._alive(cluster) == len(cluster.jobs) == 1
        assert "Found job" in cluster.get_logs()["Cluster"]

    @pytest.mark.filterwarnings("ignore:The cluster .* still holds")
    def test_a_bystanders_job_is_neither_claimed_nor_cancelled(self, start: Start) -> None:
        bystander = self._with_workers(start(job_name="bystander"), 1)
        cluster = self._with_workers(start(), 1)
        template = cluster._pools[0].template
        if template.plugins.has("find_submission"):
            for serial, expected in ((1, (cluster.jobs[0].id,)), (2, ())):
                found = BatchClient(template).search(f"{template.pool_id}-{serial}", 1)
                assert not isinstance(found, Rejected) and ids_in(found) == expected, (  # noqa: PT018
                    f"find_submission gave {found}, not {expected}, beside the bystander's job "
                    f"{bystander.jobs[0].id}. Return just the jobs whose name ends in job.tag."
                )
        assert BatchClient(template).cancel(Cancel((cluster.jobs[0].id,))) is None
        wait_until(lambda: _ended(cluster), self.patience)
        cluster.close()
        with bystander.get_client() as client:  # If its job was hit, this waits for the next.
            client.submit(time.sleep, 1).result(self.patience)
        assert [job.state for job in bystander.jobs] == [JobState.RUNNING], (
            "Another cluster's job was cancelled too. cancel must name only job_ids."
        )

    def test_jobs_end_when_their_owner_is_killed(self, start: Start) -> None:
        options = self._options(job_script_prologue="sleep 600")
        argv = [sys.executable, "-c", _OWNER, self.scheduler, json.dumps(options)]
        observer = start()
        with subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True) as owner:
            assert owner.stdout
            try:
                job_ids = json.loads(owner.stdout.readline())
                assert self.in_queue(observer, job_ids) == 2
            finally:
                os.killpg(owner.pid, signal.SIGKILL)
        wait_until(lambda: self.in_queue(observer, job_ids) == 0)

    @pytest.mark.parametrize("text", ["gene library", "é'#%j\"$(touch x),"])
    def test_awkward_paths_arrive_intact_or_are_refused(
        self, start: Start, text: str, tmp_path: Path
    ) -> None:
        try:
            cluster = start(
                log_directory=tmp_path / text, local_directory=str(tmp_path / f"{text}.")
            )
        except ConfigError as error:
            if "log_directory" not in str(error):
                raise
            return
        (worker,) = self._with_workers(cluster, 1).scheduler_info["workers"].values()
        assert worker["local_directory"].startswith(f"{tmp_path}/{text}./")
        assert cluster.jobs[0].log_path.parent == tmp_path / text
        assert "Start worker" in cluster.jobs[0].log_path.read_text()


def _ended(cluster: JobqueueCluster) -> list[JobRecord]:
    return [job for job in cluster.jobs if job.ended_at]


class _SilentSubmit:
    """Makes the submit command queue its job, and then hang without a word."""

    @hookimpl(wrapper=True)
    def submit_command(self) -> Generator[None, Command, Command]:
        command = yield
        argv = ["/bin/sh", "-c", '"$@" >/dev/null; sleep 600', "sh", *command.argv]
        return dataclasses.replace(command, argv=argv)
