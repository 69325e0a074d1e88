"""How a job starts its workers, and what they inherit."""

import gc
import os
import sys
import tempfile
import time
from types import SimpleNamespace

import dask.config
import numpy
import psutil
import pytest
from distributed import Client, get_worker

from jobqueue_core.on_nodes import shipping
from jobqueue_core.testing import wait_until


def test_workers_come_from_a_fork_server_that_shares_the_jobs_imports(start):
    def look():
        import multiprocessing

        parent = psutil.Process().parent()
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            answer = pool.apply(abs, [-1])
        return {
            "forked": parent.cmdline() == parent.parent().cmdline(),
            "collects": gc.isenabled(),
            "can_start_processes": answer == 1,
        }

    with dask.config.set({"distributed.worker.daemon": False}):
        cluster = start(cores=2, processes=2, n_workers=2)
    with Client(cluster) as client:
        client.wait_for_workers(2)
        assert len(set(client.run(lambda: numpy.random.random()).values())) == 2
        before = set(client.run(os.getpid).values())
        job = psutil.Process(min(before)).parent().parent()
        client.restart()
        assert not before & set(client.run(os.getpid).values())
        assert [name for name, holds in client.submit(look).result().items() if not holds] == []
        processes = job.children(recursive=True)
    cluster.close()
    wait_until(lambda: not any(map(is_alive, processes)))
    assert cluster.jobs[0].exit_code == 0


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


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


def test_workers_start_with_a_tornado_that_loads_its_certificates_on_import(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import ssl, tornado.iostream, tornado.netutil\n"
        "tornado.netutil._client_ssl_defaults = ssl.create_default_context()\n"
    )
    with Client(start(n_workers=1, job_script_prologue=f"export PYTHONPATH={tmp_path}")) as client:
        assert client.submit(abs, -1).result() == 1


@pytest.mark.parametrize("options", [{"start_method": "spawn", "cores": 2}, {"nanny": False}])
def test_other_ways_to_start_workers_compute_and_leave_cleanly(start, options):
    cluster = start(n_workers=1, **options)
    with Client(cluster) as client:
        assert client.submit(abs, -1).result() == 1
        cluster.wait_for_workers(options.get("cores", 1))
    cluster.close()
    assert [job.exit_code for job in cluster.jobs] == [0]


def test_a_large_resource_arrives_exactly_and_no_preload_is_left(start, tmp_path):
    resources = {"MEM": 8 * 2**30}
    cluster = start(gpus=2, resources=resources, local_directory=str(tmp_path), n_workers=2)
    with Client(cluster) as client:
        assert client.submit(abs, -1, resources=resources).result(timeout=60) == 1
    assert f"-1-1-{cluster.jobs[0].id}.py" in cluster.jobs[0].log_path.read_text()
    assert not [*tmp_path.rglob("*.py"), *tmp_path.rglob("*.pyc")]


def test_a_python_that_sets_a_long_tmpdir_still_starts_several_workers(start, tmp_path):
    (long := tmp_path / ("x" * 110)).mkdir()
    cluster = start(cores=2, n_workers=2, python=f"env TMPDIR={long} {sys.executable}")
    with Client(cluster) as client:
        client.wait_for_workers(2)
        assert set(client.run(os.getenv, "TMPDIR").values()) == {str(long)}


@pytest.mark.parametrize(
    ("variable", "name", "cores"),
    [("TMPDIR", "x" * 110, 2), ("TMP", "x" * 110, 1), ("TEMP", "é" * 45, 2)],
    ids=["TMPDIR", "TMP-as-on-grid-engine", "long-only-in-bytes"],
)
def test_workers_start_in_a_job_whose_temporary_folder_has_a_long_path(
    start, variable, name, cores
):
    with tempfile.TemporaryDirectory(prefix=name, dir="/tmp") as long:
        prologue = ["unset TMPDIR TEMP TMP", f"export {variable}={long}"]
        with start(cores=cores, n_workers=cores, job_script_prologue=prologue) as cluster:
            cluster.wait_for_workers(cores)
            with Client(cluster) as client:
                assert set(client.run(tempfile.gettempdir).values()) == {long}


def test_an_idle_worker_polls_less_and_is_profiled_again_when_it_works(start):
    def polling(dask_worker):
        callbacks = dask_worker.periodic_callbacks
        return callbacks["profile"].is_running(), callbacks["memory_monitor"].callback_time

    def while_it_works():
        time.sleep(0.5)
        return polling(get_worker())

    profiling = "export DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=True"
    with Client(start(n_workers=1, memory="1GiB", job_script_prologue=profiling)) as client:
        wait_until(lambda: list(client.run(polling).values()) == [(False, 1000)])
        assert client.submit(while_it_works).result() == (True, 100)
        wait_until(lambda: client.profile()["count"] > 0)
        nannies = client.run(lambda dask_worker: set(dask_worker.periodic_callbacks), nanny=True)
        assert list(nannies.values()) == [{"memory_monitor"}]


def test_a_long_task_after_trivial_ones_is_profiled(start):
    def until_profiled():
        while not get_worker().periodic_callbacks["profile"].is_running():
            time.sleep(0.05)
        return True

    profiling = "export DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=True"
    with Client(start(n_workers=1, job_script_prologue=profiling)) as client:
        assert client.gather(client.map(abs, range(20))) == list(range(20))
        assert client.submit(until_profiled).result(60)


def test_another_python_runs_our_plugins_from_their_text(start, monkeypatch):
    monkeypatch.setattr(shipping, "MAGIC_NUMBER", b"none")
    monkeypatch.setattr(shipping, "marshal", SimpleNamespace(dumps=lambda code: b"unreadable"))
    with Client(start(n_workers=1)) as client:
        client.wait_for_workers(1)
        (plugins,) = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
    assert {"jobqueue-store", "jobqueue-usage", "jobqueue-tls"} <= set(plugins)
