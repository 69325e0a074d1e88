"""Long waits, pre-emption, a bad node and a hanging folder, on a real Slurm.

It needs the test bed with TESTBED_NODES=7 TESTBED_BAD_NODE=node4 TESTBED_PREEMPTION=1 and
TESTBED_ACCOUNTING=1. The stories mostly wait, so they run side by side, each on nodes of its own.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import queues
from distributed import Client
from side_by_side import LONG, mounted, stories_fixture

from jobqueue_core import JobState, make_cluster
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.testing import wait_until

pytestmark = [pytest.mark.testbed("slurm"), pytest.mark.timeout(900)]

OWNER = """
import sys, time
from jobqueue_core import make_cluster
cluster = make_cluster("slurm", job_name="orphan", shared_temp_directory=sys.argv[1], n_workers=2,
                       job_extra_directives="--begin=now+1hour")
time.sleep(900)
"""


@contextlib.contextmanager
def connected(*directives, node="node1", **options):
    own = [*directives, *([f"--nodelist={node}"] if node else [])]
    with (
        make_cluster("slurm", job_extra_directives=own, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield cluster, client


def said(cluster):
    return cluster.get_logs(scheduler=False, workers=False)["Cluster"]


def counted(folder, seconds):
    def task(number):
        with (folder / "runs").open("a") as runs:
            runs.write(f"{number}\n")
        time.sleep(seconds)
        return number

    return task


def runs_in(folder):
    path = folder / "runs"
    return sorted(map(int, path.read_text().split())) if path.exists() else []


def push_out(node):
    queues.run(f"sbatch -p high -w {node} -c 64 -t 1 -o /dev/null --wrap true")


def queued(name):
    return queues.run("squeue -h -r -o %j").count(f"{name}-")


def a_wait_longer_than_the_walltime(folder):
    with connected("--begin=now+70", walltime="1m") as (cluster, client):
        cluster.scale(jobs=2)
        numbers = client.map(counted(folder, 1), range(140))
        numbers[0].result()
        scattered = client.scatter(1000)
        assert client.submit(sum, [*numbers, scattered]).result() == sum(range(140)) + 1000
        assert "(BeginTime), expected to start at" in said(cluster)
    assert runs_in(folder) == list(range(140))
    assert len({job.id.partition("_")[0] for job in cluster.jobs if job.started_at}) >= 2


def preemption_with_a_grace_time(folder):
    with connected(node="node2", queue="low", job_cpu=64, n_workers=1) as (cluster, client):
        numbers = client.map(counted(folder, 1), range(60))
        numbers[0].result()
        push_out("node2")
        assert client.submit(sum, numbers).result() == sum(range(60))
        assert "is being pre-empted" in said(cluster)
    assert runs_in(folder) == list(range(60))
    assert (cluster.jobs[0].state, cluster.jobs[0].exit_code) == (JobState.COMPLETED, 0)


def preemption_of_two_nodes_with_a_grace_time(folder):
    options = {"queue": "low", "nodes": 2, "job_cpu": 64, "n_workers": 2, "poll_interval": 2}
    with connected(node="node[6-7]", **options) as (cluster, client):
        client.wait_for_workers(2, LONG)
        numbers = client.map(counted(folder, 1), range(30))
        numbers[0].result()
        push_out("node7")
        assert client.submit(sum, numbers).result() == sum(range(30))
        client.cancel(numbers)
        wait_until(lambda: len(cluster.jobs) == 2 and len(cluster.jobs[1].workers) == 2, LONG)
        assert "is being pre-empted" in said(cluster)
        queues.run(f"scancel {cluster.jobs[1].id}")
        wait_until(lambda: cluster.jobs[1].ended_at, LONG)
        assert runs_in(folder) == list(range(30)), (said(cluster), cluster.get_logs())
    # The second has stopped its workers and exited by itself, and was not killed after KillWait.
    assert [(job.state, job.exit_code) for job in cluster.jobs[:2]] == [
        (JobState.COMPLETED, 0),
        (JobState.CANCELLED, 143),
    ]


def preemption_four_times_during_one_task(folder):
    count = counted(folder, 0)

    def task():
        count(0)
        while not (folder / "gate").exists():
            time.sleep(0.2)
        return "done"

    options = {"queue": "requeue", "job_cpu": 64, "n_workers": 1, "poll_interval": 2}
    with connected(node="node3", **options) as (_, client):
        future = client.submit(task)
        for attempt in range(1, 6):
            wait_until(lambda n=attempt: len(runs_in(folder)) == n or future.done(), LONG)
            push_out("node3") if attempt < 5 else (folder / "gate").touch()
        assert future.result() == "done"


def a_warning_signal(folder):
    with connected("--signal=B:USR1@30", walltime="30m", n_workers=1) as (cluster, client):
        first = client.submit(counted(folder, 0), 7)
        first.result()
        queues.run(f"scontrol update job {cluster.jobs[0].id} TimeLimit=1-0")
        # Not a whole day: Slurm's start can be a moment before the one that we hear of.
        nearly = cluster.jobs[0].started_at + timedelta(hours=23, minutes=58)
        wait_until(lambda: cluster.jobs[0].deadline > nearly, LONG)
        queues.run(f"scancel --batch --signal=USR1 {cluster.jobs[0].id}")
        wait_until(lambda: cluster.jobs[0].ended_at, LONG)
        assert client.submit(abs, first).result() == 7
    assert (runs_in(folder), cluster.jobs[0].exit_code) == ([7], 0)


def a_suspended_job(folder):
    with connected(n_workers=2) as (cluster, client):
        client.wait_for_workers(2)
        numbers = client.map(counted(folder, 1), range(20))
        numbers[0].result()
        queues.run(f"scontrol suspend {cluster.jobs[0].id}")
        assert client.submit(sum, numbers).result(LONG) == sum(range(20))
        assert "has been suspended" in said(cluster)


def a_bad_node(folder):
    queues.run("scontrol create partition=mixed nodes=node[4-5] MaxTime=60 PreemptMode=OFF")
    with connected(node="", queue="mixed", job_cpu=32) as (cluster, client):
        cluster.scale(jobs=2)
        client.wait_for_workers(2, LONG)
        assert {job.node for job in cluster.jobs if not job.ended_at} == {"node5"}
        assert " on node4 failed" in said(cluster)
        # The good node is now full, so a scheduler_job meets the bad one too.
        with ThreadPoolExecutor() as threads:
            options = {"name": "unlucky", "queue": "mixed", "scheduler_job": {"memory": "1GiB"}}
            starting = threads.submit(make_cluster, "slurm", **options)
            files = ClusterFiles.of("unlucky")
            wait_until(lambda: (files.read(Record.JOB) or {}).get("excluded") == ["node4"], LONG)
            cluster.scale(0)
            starting.result().shutdown()


def a_partition_that_is_closed_for_a_while(folder):
    queues.run("scontrol create partition=closing nodes=node1 MaxTime=60 PreemptMode=OFF")
    with connected(queue="closing", n_workers=1) as (cluster, client):
        client.wait_for_workers(1)
        queues.run("scontrol update partition=closing state=DRAIN")
        cluster.scale(jobs=2)
        wait_until(lambda: "Required partition not available" in said(cluster))
        queues.run("scontrol update partition=closing state=UP")
        client.wait_for_workers(2, LONG)
        assert said(cluster).count("Required partition not available") == 1


def a_result_that_waits_is_explained(folder):
    with connected(queue="members", account="other", n_workers=1) as (cluster, client):
        future = client.submit(abs, -1)
        wait_until(lambda: "account not permitted" in said(cluster), LONG)
        queues.run(f"scontrol update job {cluster.jobs[0].id} account=science StartTime=now+2hours")
        wait_until(lambda: "(BeginTime), expected to start at" in said(cluster), LONG)
        lines = said(cluster).splitlines()
        assert (len(set(lines)), future.status) == (len(lines), "pending")


def a_close_while_the_folder_hangs(folder):
    with mounted(folder) as (shared, hang):
        options = {"shared_temp_directory": shared, "job_name": "hanging", "n_workers": 2}
        with connected("--begin=now+1hour", **options) as (cluster, _):
            wait_until(lambda: queued("hanging") == 2)
            hang()
            cluster.scale(jobs=4)
        assert queued("hanging") == 0


def a_kill_while_the_folder_hangs(folder):
    with mounted(folder) as (shared, hang):
        with subprocess.Popen([sys.executable, "-c", OWNER, shared]) as owner:
            try:
                wait_until(lambda: queued("orphan") == 2, LONG)
                hang()
            finally:
                os.kill(owner.pid, signal.SIGKILL)
        wait_until(lambda: queued("orphan") == 0, LONG)


STORIES = [
    a_wait_longer_than_the_walltime,
    preemption_with_a_grace_time,
    preemption_of_two_nodes_with_a_grace_time,
    preemption_four_times_during_one_task,
    a_warning_signal,
    a_suspended_job,
    a_bad_node,
    a_partition_that_is_closed_for_a_while,
    a_result_that_waits_is_explained,
    a_close_while_the_folder_hangs,
    a_kill_while_the_folder_hangs,
]


runs = stories_fixture()


@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.__name__)
def test_the_promises_hold(runs, story):
    runs[story].result()
