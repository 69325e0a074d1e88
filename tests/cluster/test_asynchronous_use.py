"""A cluster on the caller's own event loop."""

import asyncio
import subprocess
import sys
import threading

import pytest

from jobqueue_core import (
    ConfigError,
    make_cluster,
)
from jobqueue_core.host import transport

NEVER_STARTS = {"job_script_prologue": "sleep 600"}


def live(cluster):
    return [job for job in cluster.jobs if not job.state.ended]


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


@pytest.mark.parametrize("needs", ["detection", "submit_host", "inspect_site"])
def test_an_asynchronous_cluster_runs_no_command_on_the_callers_loop(needs, tmp_path, monkeypatch):
    programs = {"sbatch": "echo slurm 22.05", "ssh": "for last; do :; done; exec /bin/sh -s"}
    for name, code in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{code}\n")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    arguments, options = {
        "detection": ([], {}),
        "submit_host": (["slurm"], {"submit_host": "login", "shared_temp_directory": tmp_path}),
        "inspect_site": (["lsf"], {}),
    }[needs]
    threads, popen = [], transport.subprocess.Popen

    def noting_the_thread(argv, **more):
        threads.append(threading.current_thread())
        return popen(argv, **more)

    monkeypatch.setattr(transport.subprocess, "Popen", noting_the_thread)

    async def session():
        here = {"asynchronous": True, "scheduler_host": "127.0.0.1", "name": "mine"}
        cluster = make_cluster(*arguments, **here, **options)
        await cluster.scale(1)
        await cluster.scale(0)
        async with cluster:
            assert (cluster.name, cluster.n_workers) == ("mine", 0)

    asyncio.run(session())
    assert threads
    assert threading.main_thread() not in threads


def test_an_asynchronous_cluster_reports_bad_options_as_soon_as_it_can(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")

    async def session():
        with pytest.raises(ConfigError, match="cores=0"):
            make_cluster("slurm", asynchronous=True, cores=0)
        cluster = make_cluster(asynchronous=True)
        with pytest.raises(ConfigError, match="None was detected"):
            await cluster
        assert (cluster.status.name, "has not started" in repr(cluster)) == ("closed", True)

    asyncio.run(session())


def test_a_cluster_that_outlives_its_event_loop_is_ended_at_exit_with_no_error():
    program = """
import asyncio
from jobqueue_core import make_cluster

async def main():
    return await make_cluster("local", asynchronous=True)

cluster = asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, "loop property" in done.stderr) == (0, False), done.stderr
