import asyncio
import dataclasses
import gc
import logging
import os
import sys
import threading
import time
import weakref

import dask.config
import psutil
import pytest
from distributed import Client, get_worker
from distributed.deploy import Adaptive, Cluster
from distributed.exceptions import WorkerStartTimeoutError

from jobqueue_core import (
    ConfigError,
    JobFailedError,
    JobqueueError,
    SubmitError,
    connect,
    make_cluster,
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


def test_a_script_can_be_seen_where_the_scheduler_is_missing(start, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    cluster = start("lsf", cores=2)
    assert isinstance(cluster, Cluster)
    assert cluster.job_script().startswith(f"#!/usr/bin/env bash\n{cluster.job_header}\n")
    assert cluster.scheduler_address in cluster.job_script()
    assert cluster.name in cluster._repr_html_()
    cluster.scale(1)
    with Client(cluster) as client:
        for wait in (cluster.wait_for_workers, client.scatter):
            with pytest.raises(SubmitError, match="bsub: command not found"):
                wait(1)


def test_errors_reach_every_kind_of_wait_and_scale_tries_afresh(start, tmp_path):
    cluster = start(python=str(tmp_path / "python"))
    cluster.adapt(maximum=1, interval="100ms")
    with Client(cluster) as client:
        blocked = client.submit(sum, client.map(abs, range(50)))
        for wait in (
            blocked.result,
            lambda: client.wait_for_workers(1),
            client.submit(abs, 1).result,
        ):
            with pytest.raises(
                JobFailedError, match=r"(?s)exit code 127.*Set python=.*No such file"
            ):
                wait()
        assert len(cluster.jobs) == 3
        (tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
        (tmp_path / "python").chmod(0o700)
        cluster.scale(1)
        assert client.submit(abs, -2).result() == 2


def test_unreadable_keys_are_explained(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The working directory is tried next.
    cluster = start(job_script_prologue='rm -f "$jq_inputs"/*.pem', n_workers=1)
    with pytest.raises(JobFailedError, match="cannot read its keys"):
        cluster.wait_for_workers(1)
    failed = sum(job.state == "failed" for job in cluster.jobs)
    assert cluster.report().pools["default"].jobs_failed == failed > 0
    assert f"; {failed} failed" in repr(cluster.report())


def test_a_wait_that_times_out_or_is_hopeless_says_why(start, caplog):
    cluster = start(n_workers=1, **NEVER_STARTS)
    wait_until(lambda: cluster.jobs)
    with pytest.raises(WorkerStartTimeoutError):
        cluster.wait_for_workers(2, timeout="100ms")
    assert "asked for only 1" in caplog.text
    assert f"timed out: job {cluster.jobs[0].id} is " in caplog.text


def test_a_wait_is_called_hopeless_when_it_becomes_so_and_not_before(start, caplog):
    async def wait():
        waiting = asyncio.ensure_future(cluster._await_workers(1, None))
        await asyncio.sleep(0)  # The wait has begun, with no job asked for yet.
        cluster.scale(jobs=1)
        return waiting

    cluster = start(**NEVER_STARTS)
    waiting = cluster.sync(wait)
    wait_until(lambda: cluster.jobs)
    assert "asked for only" not in caplog.text
    cluster.scale(jobs=0)
    wait_until(lambda: "asked for only 0" in caplog.text)
    cluster.loop.add_callback(waiting.cancel)


def test_settings_reach_the_workers_and_survive_a_restart(start, monkeypatch):
    def look():
        names = ("SECRET", "OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_")
        memory = get_worker().memory_manager
        thresholds = memory.memory_spill_fraction, memory.memory_pause_fraction
        return *map(os.environ.get, names), *thresholds, memory.memory_limit, hash("x")

    with dask.config.set({"distributed.nanny.pre-spawn-environ.SECRET": "hunter2"}):
        cluster = start(
            cores=2,
            memory="2GiB",
            blas_threads=3,
            memory_spill=0.5,
            memory_pause=False,
            n_workers=2,
        )
    assert "hunter2" not in cluster.job_script()
    with Client(cluster) as client:
        client.wait_for_workers(2)
        seen = [client.submit(look, workers=w, pure=False).result() for w in client.nthreads()]
        client.restart()
        seen += [client.submit(look, workers=w, pure=False).result() for w in client.nthreads()]
    assert seen == [("hunter2", "3", "65536", 0.5, False, 2**30, seen[0][-1])] * 4
    assert len(cluster.jobs) == 1


def test_workers_of_one_fork_server_draw_different_random_numbers(start):
    def draw():
        import random

        import numpy

        return random.random(), numpy.random.random()

    with Client(start(cores=3, n_workers=3)) as client:
        client.wait_for_workers(3)
        assert len({x for pair in client.run(draw).values() for x in pair}) == 6


@pytest.mark.parametrize("options", [{"start_method": "fork", "cores": 2}, {"nanny": False}])
def test_other_ways_to_start_workers_compute_and_leave_cleanly(start, options):
    cluster = start(n_workers=1, **options)
    with Client(cluster) as client:
        assert client.submit(abs, -1).result() == 1
        cluster.wait_for_workers(options.get("cores", 1))
    cluster.close()
    assert [job.exit_code for job in cluster.jobs] == [0]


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


def test_a_shutdown_from_afar_ends_the_jobs_and_replaces_none(start):
    cluster = start(n_workers=1)
    cluster.wait_for_workers(1)
    Client(cluster.scheduler_address, security=cluster.security).shutdown()
    wait_until(lambda: cluster.status.name == "closed")
    assert [job.state.ended for job in cluster.jobs] == [True]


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


def test_asynchronous_use_before_and_after_the_start():
    async def session():
        cluster = make_cluster("local", asynchronous=True, **NEVER_STARTS)
        await cluster.scale(1)
        assert await cluster is await cluster
        while not cluster.jobs:
            await asyncio.sleep(0.05)
        assert set(await cluster.get_logs()) == {"Cluster", "Scheduler"}
        await asyncio.gather(cluster.close(), cluster.close())
        return cluster

    assert not live(asyncio.run(session()))


def test_closing_leaves_no_thread_descriptor_or_file(start, state_home, caplog):
    def usage():
        return threading.active_count(), psutil.Process().num_fds()

    start().close()
    before = usage()
    for _ in range(5):
        start().close()
    wait_until(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))
    assert list(state_home.glob("*/*")) == []
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_folder_that_cannot_be_written_is_named(state_home):
    with pytest.raises(JobqueueError, match=r"/dev/null/x.*shared_temp_directory"):
        make_cluster("local", shared_temp_directory="/dev/null/x")
    assert not list(state_home.glob("ledger/*"))


def test_a_large_resource_arrives_exactly_and_no_preload_is_left(start, tmp_path):
    resources = {"MEM": 8 * 2**30}
    cluster = start(gpus=2, resources=resources, local_directory=str(tmp_path), n_workers=2)
    with Client(cluster) as client:
        assert client.submit(abs, -1, resources=resources).result(timeout=60) == 1
    assert f"-1-1-{cluster.jobs[0].id}.py" in cluster.jobs[0].log_path.read_text()
    assert not [*tmp_path.rglob("*.py"), *tmp_path.rglob("*.pyc")]


def test_handles_on_a_running_cluster_share_one_thread(start):
    start(name="mine")
    handles = [connect("mine")]
    threads = threading.active_count()
    handles += [connect("mine") for _ in range(10)]
    assert threading.active_count() < threads + 5


def test_a_closed_cluster_is_freed(request):
    logging.disable()  # pytest keeps each record, and a traceback in one may hold the scheduler.
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    with (
        make_cluster("local", n_workers=1, dashboard_address=None) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        assert client.submit(abs, -1).result() == 1
        scheduler = weakref.ref(cluster.scheduler)
    del cluster, client
    wait_until(lambda: gc.collect() >= 0 and scheduler() is None)
