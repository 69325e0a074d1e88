"""Clusters in a process or a job of their own, on `local`."""

import asyncio
import importlib
import json
import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path

import psutil
import pytest
import queues
from distributed import Client

from jobqueue_core import (
    ConfigError,
    JobFailedError,
    JobqueueError,
    JobState,
    Status,
    cluster_classes,
    connect,
    make_cluster,
)
from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.detached import link
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.on_this_host import OnThisHost
from jobqueue_core.detached.scheduler_job.followed_job import FollowedJob
from jobqueue_core.options.sources import Config
from jobqueue_core.testing import wait_until

OPTIONS = {"name": "a/b c", "detach": True, "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(autouse=True)
def stop_all(state_home):
    yield
    for files in ClusterFiles.all():
        OnThisHost(files.name).stop()


def cli(*arguments):
    argv = [Path(sys.executable).with_name("jobqueue"), *arguments]
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


def owner_pid():
    return ClusterFiles.of(OPTIONS["name"]).read(Record.OWNER)["pid"]


def test_callers_that_race_share_one_cluster_which_outlives_them(state_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(make_cluster, "local", memory="1GiB", **OPTIONS) for _ in range(3)]
    first, *others = (call.result() for call in calls)
    assert {each.scheduler_address for each in others} == {first.scheduler_address}
    assert owner_pid() not in [child.pid for child in psutil.Process().children(recursive=True)]
    (folder,) = (state_home / "detached").iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    # Both the Dask scheduler and the worker have to import it, and it is newer than they are.
    (tmp_path / "late").mkdir()
    (tmp_path / "late/late_module.py").write_text("def triple(x): return 3 * x\n")
    monkeypatch.syspath_prepend(tmp_path / "late")
    triple = importlib.import_module("late_module").triple
    with first, Client(first) as client:
        first.scale(1)
        client.publish_dataset(answer=client.submit(triple, 14))
        assert client.get_dataset("answer").result() == 42
        assert client.run_on_scheduler(os.getcwd) == str(tmp_path)
        (job,) = first.jobs

    with pytest.raises(ConfigError, match=r"cores is 1, not 2\n +memory is 1073741824, not unset"):
        make_cluster("local", cores=2, **OPTIONS)
    again = cluster_classes(__name__, Named="local")("Named")(memory=2**30, **OPTIONS)
    with Client(again) as client:
        assert client.get_dataset("answer").result() == 42
    assert [each.id for each in again.jobs] == [job.id]
    again.shutdown()
    assert queues.count("local", [job.id]) == 0
    assert (queues.keys_under(state_home), list(state_home.glob("ledger/*"))) == ([], [])
    with pytest.raises(JobqueueError, match=r"No cluster named 'a/b c' is running\. See"):
        connect("a/b c")


def test_threads_that_make_their_first_handles_at_once_share_one_loop(monkeypatch):
    class SlowRunner:
        def start(self):
            time.sleep(0.2)
            self.loop = object()

    monkeypatch.setattr(link, "LoopRunner", SlowRunner)
    with ThreadPoolExecutor() as threads:
        assert len(set(threads.map(link.shared_loop, ["raced for"] * 3))) == 1


def test_an_error_at_its_start_is_raised_here():
    with pytest.raises(ConfigError, match="scheduler_interface='nope', but this host has no such"):
        make_cluster("local", scheduler_interface="nope", **OPTIONS)
    job = {"job_script_prologue": "echo no such module; exit 3"}
    with pytest.raises(JobFailedError, match=r"(?s)exited with code 3.*no such module"):
        make_cluster("local", scheduler_job=job, **OPTIONS)
    assert not OnThisHost(OPTIONS["name"]).is_running()


def test_unused_it_ends_and_the_next_caller_hears_how_the_last_one_did(caplog):
    async def use():
        async with make_cluster("local", idle_limit="5s", asynchronous=True, **OPTIONS) as cluster:
            async with Client(cluster, asynchronous=True) as client:
                await cluster.scale(0)
                return await client.run_on_scheduler(os.getpid)

    assert asyncio.run(use()) == owner_pid()
    wait_until(lambda: not OnThisHost(OPTIONS["name"]).is_running())
    with pytest.raises(JobqueueError, match=r"no client and no task for 0:00:05 \(idle_limit\)"):
        connect(OPTIONS["name"])

    make_cluster("local", n_workers=1, python="false", **OPTIONS).close()
    assert "(idle_limit). A new one is started." in caplog.text
    wait_until(lambda: "exit code 1" in ClusterFiles.of(OPTIONS["name"]).log.read_text())
    cluster = connect(OPTIONS["name"])
    wait_until(lambda: "exit code 1" in caplog.text)  # It was said while nobody listened.
    os.kill(owner_pid(), signal.SIGKILL)
    wait_until(lambda: cluster.status.name == "closed")
    with pytest.raises(JobqueueError, match="was killed"):
        connect(OPTIONS["name"])


def test_a_scheduler_job_outlives_its_monitor_and_warns_before_its_walltime(
    caplog, recwarn, state_home
):
    options = OPTIONS | {"scheduler_job": {"walltime": "1h"}}
    cluster = make_cluster("local", **options)
    files = ClusterFiles.of(OPTIONS["name"])
    (monitor,) = queues.processes_with("monitor", files.path)
    monitor.kill()
    wait_until(lambda: queues.count("local", [monitor.pid]) == 0)

    def leave(seconds):
        """The job's clock, as a monitor would write it down."""
        job = files.read(Record.JOB)
        now = time.time()
        files.write(Record.JOB, job | {"started_at": now - 3000, "deadline": now + seconds})

    with Client(cluster):
        leave(630)
        wait_until(
            lambda: any("its scheduler_job in 0:07" in str(each.message) for each in recwarn.list)
        )
    wait_until(lambda: "its scheduler_job in 0:07" in caplog.text)
    leave(30)
    wait_until(lambda: cluster.status.name == "closed")
    assert "reached its walltime" in caplog.text
    wait_until(lambda: queues.count("local", [files.read(Record.JOB)["id"]]) == 0)
    assert queues.keys_under(state_home) == []


def test_the_command_line_starts_steers_and_stops_it():
    flags = ["--name", "mine", "--job-script-prologue", "sleep 600", "--dashboard-address", ":0"]
    assert "jobqueue stop mine" in cli("start", "local", "--detach", *flags)
    cluster = connect("mine", shutdown_on_close=False)
    assert cluster.n_workers == 1
    cli("scale", "mine", "--jobs", "2")
    assert cluster.n_workers == 2
    assert "from 2 to 3 workers" in cli("adapt", "mine", "--minimum", "2", "--maximum-jobs", "3")
    cli("stop", "mine")
    assert json.loads(cli("ps", "--json")) == []


def test_each_handle_has_the_report_of_its_own_cluster_after_the_end():
    first = make_cluster("local", **OPTIONS)
    bystander = make_cluster("local", **OPTIONS)
    first.scale(1)
    first.wait_for_workers(1)
    running = first.report()
    first.shutdown()
    unused = make_cluster("local", **OPTIONS)
    unused.shutdown()
    assert (unused.report().state, unused.report().core_hours) == ("closed", 0)
    wait_until(lambda: bystander.status.name == "closed")
    for handle in (first, bystander):
        assert (handle.report().id, handle.report().state) == (running.id, "closed")


@pytest.mark.parametrize("off", [-900, 900])
@pytest.mark.parametrize("clock", ["node", "scheduler"])
def test_a_scheduler_jobs_deadline_is_by_the_clock_of_its_node(clock, off):
    start = datetime.now().astimezone() + timedelta(seconds=off * (clock == "scheduler"))
    node_start = int(time.time()) + off * (clock == "node")
    options = UserOptions("local", {"scheduler_job": {}}, Config())
    files = ClusterFiles.of("mine")
    files.create()
    job = {"pool_id": "0000aaaa", "id": "1", "walltime": None, "submitted_at": time.time()}
    files.write(Record.JOB, job | {"started_at": node_start})
    times = {"started_at": start, "deadline": start + timedelta(hours=1)}
    FollowedJob(files, options, Record.JOB)._judge(Status(JobState.RUNNING, **times), serves=False)
    assert files.read(Record.JOB)["deadline"] == pytest.approx(node_start + 3600)
