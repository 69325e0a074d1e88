"""What somebody who waits for workers gets: workers, or the reason."""

import asyncio
import os
import pty
import subprocess
import sys

import pytest
from distributed import Client
from distributed.deploy import Cluster
from distributed.exceptions import WorkerStartTimeoutError

from jobqueue_core import (
    JobFailedError,
    SubmitError,
)
from jobqueue_core.testing import wait_until

NEVER_STARTS = {"job_script_prologue": "sleep 600"}
WAITER = """
from jobqueue_core import make_cluster
with make_cluster("local", n_workers=1, job_script_prologue="sleep 2") as cluster:
    cluster.wait_for_workers(1)
"""


def test_progress_shows_on_a_terminal_and_not_in_a_pipe():
    piped = subprocess.run([sys.executable, "-c", WAITER], capture_output=True, check=True)
    assert piped.stdout + piped.stderr == b""
    screen, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", WAITER], stderr=terminal, check=True)
    assert b"0/1 workers, " in os.read(screen, 10_000)
    os.close(screen)
    os.close(terminal)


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
        waiting = asyncio.ensure_future(cluster._wait_for_workers(1, None))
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
