"""From scale() and adapt() to jobs."""

import dataclasses
import sys
import time

import pytest
from distributed import Client
from distributed.deploy import Adaptive

from jobqueue_core import (
    Command,
    ConfigError,
    JobqueueError,
    hookimpl,
)
from jobqueue_core.testing import wait_until

NEVER_STARTS = {"job_script_prologue": "sleep 600"}


def live(cluster):
    return [job for job in cluster.jobs if not job.state.ended]


@pytest.mark.parametrize(
    ("amount", "jobs"),
    [({"n": 2}, 1), ({"n": 6}, 2), ({"jobs": 2}, 2), ({"cores": 11}, 2), ({"memory": "21GB"}, 3)],
)
def test_scale_rounds_up_to_jobs(start, amount, jobs):
    cluster = start(cores=10, processes=5, memory="10GB", **NEVER_STARTS)
    cluster.scale(**amount)
    assert f"jobs=0/{jobs}, workers=0" in repr(cluster)
    assert len(wait_until(lambda: cluster.jobs)) == jobs
    assert len(cluster.requested) == 5 * jobs


def test_impossible_amounts_are_refused_at_once(start):
    cluster = start(cores=4)
    for amount in (
        {},
        {"n": -1},
        {"n": "2"},
        {"memory": "8GB"},
        {"jobs": 10**6},
        {"n": float("nan")},
    ):
        with pytest.raises(ConfigError):
            cluster.scale(**amount)
    for bounds in ({"max_jobs": 2}, {"minimum": 9, "maximum": 7}, {"maximum_jobs": -1}):
        with pytest.raises(ConfigError):
            cluster.adapt(**bounds)
    cluster.close()
    with pytest.raises(JobqueueError, match="closed"):
        cluster.scale(1)


@pytest.mark.parametrize("asked_by", ["client", "lifetime"])
def test_workers_that_retire_are_replaced_without_a_warning(start, caplog, asked_by):
    def end_lifetime(dask_worker):
        dask_worker.loop.call_later(1, dask_worker.close_gracefully)

    cluster = start(n_workers=1)
    with Client(cluster) as client:
        client.wait_for_workers(1)
        if asked_by == "client":
            client.retire_workers(list(cluster.scheduler.workers))
        else:
            client.run(end_lifetime, on_error="ignore")
        wait_until(lambda: cluster.jobs[0].ended_at)
        assert cluster.jobs[0].state == "completed"
        assert client.submit(abs, -1).result() == 1
    assert "unasked" not in caplog.text


def test_scaling_down_by_name_gives_up_that_very_job(start):
    cluster = start(n_workers=2, job_script_prologue='[ "$jq_index" = 1 ] || sleep 600')
    cluster.wait_for_workers(1)
    cluster.scale_down(cluster.jobs[0].workers)
    wait_until(lambda: cluster.jobs[0].ended_at)
    assert [job.state for job in cluster.jobs] == ["completed", "running"]


def test_workers_with_too_little_memory_to_work_are_pointed_out(start, caplog):
    start(memory="40MiB", memory_terminate=False, n_workers=1)
    wait_until(lambda: "only 40.00 MiB of memory" in caplog.text)


def test_records_are_read_only(start):
    cluster = start(n_workers=1, walltime="1h", **NEVER_STARTS)
    (job,) = wait_until(lambda: [job for job in cluster.jobs if job.started_at])
    assert (job.deadline - job.started_at).total_seconds() == 3600
    with pytest.raises(dataclasses.FrozenInstanceError):
        job.id = "1"


def test_a_users_adaptive_subclass_keeps_its_target(start):
    class Three(Adaptive):
        async def target(self):
            return 3

    cluster = start(cores=2, **NEVER_STARTS)
    assert cluster.adapt(Three, maximum_cores=8).maximum == 8
    assert len(wait_until(lambda: live(cluster))) == 2


def test_queued_jobs_survive_while_work_waits_and_then_go(start):
    cluster = start(cores=2, **NEVER_STARTS)
    adaptive = cluster.adapt(maximum_jobs=6, interval="10ms")
    with Client(cluster) as client:
        futures = client.map(time.sleep, [0.01] * 1000, pure=False)
        wait_until(lambda: len(cluster.jobs) == 6)
        del futures[1:]
        wait_until(lambda: len(cluster.scheduler.tasks) == 1)
        for _ in range(20):
            cluster.sync(adaptive.adapt)
        assert len(live(cluster)) == len(cluster.jobs) == 6
        del futures
        wait_until(lambda: not live(cluster))


def test_requested_can_be_read_while_jobs_change(start, request):
    class Instant:
        @hookimpl
        def submit_command(self):
            return Command(["echo", "1"])

        @hookimpl
        def cancel(self):
            return Command(["true"])

        @hookimpl
        def omit_hooks(self):
            return ["query_status"]

    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    cluster = start("slurm", plugins=Instant)
    sys.setswitchinterval(1e-5)
    for jobs in (500, 0) * 3:
        cluster.scale(jobs=jobs)
        while (count := len(cluster.requested)) != jobs:
            assert count == 500 - jobs


def test_amounts_and_times_that_cannot_be_are_named(start):
    cluster = start(memory="1GiB")
    for unit in ("n", "jobs", "cores", "memory"):
        with pytest.raises(ConfigError, match=r"1\.00e\+400"):
            cluster.scale(**{unit: 10**400})
    with pytest.raises(ConfigError, match="at most 100000 jobs"):
        cluster.adapt(maximum=10**5000)
    for name, value in [
        ("target_duration", 0),
        ("target_duration", "soon"),
        ("interval", -1),
        ("interval", ""),
        ("wait_count", "3"),
    ]:
        with pytest.raises(ConfigError, match=f"Cannot adapt with {name}={value!r}"):
            cluster.adapt(**{name: value})
