"""A SIGTERM to every process, where the launcher has said that it only starts a grace time."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import time

import psutil
import pytest
from distributed import Client

from jobqueue_core.testing import wait_until

LAUNCHER = "env JOBQUEUE_OUTLAST_SIGTERM=true"


def signal_the_node(worker_pid):
    script = next(p for p in psutil.Process(worker_pid).parents() if "node" in p.cmdline())
    for process in [script, *script.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):  # The script may have ended it already.
            process.terminate()


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_a_running_task_finishes_and_the_job_still_closes(start, tmp_path, start_method):
    def task():
        (tmp_path / "started").touch(exist_ok=False)
        while not (tmp_path / "gate").exists():
            time.sleep(0.05)
        return os.getpid()

    cluster = start(nodes=2, launcher=LAUNCHER, start_method=start_method, n_workers=1)
    with Client(cluster) as client:
        pid = client.submit(os.getpid).result()
        future = client.submit(task)
        wait_until((tmp_path / "started").exists)
        signal_the_node(pid)
        (tmp_path / "gate").touch()
        assert future.result() == pid
    cluster.close()
    assert cluster.jobs[0].exit_code == 0


def test_the_signal_ends_a_job_that_does_not_go_on(start):
    options = {"launcher": LAUNCHER.replace("true", "false"), "job_script_epilogue": "echo bye"}
    cluster = start(nodes=2, n_workers=1, **options)
    with Client(cluster) as client:
        signal_the_node(client.submit(os.getpid).result())
        wait_until(lambda: cluster.jobs[0].ended_at)
    assert cluster.jobs[0].exit_code == 143
    assert "bye" in cluster.jobs[0].log_path.read_text().split()


def test_programs_obey_the_signal_and_a_task_that_loses_one_runs_again(start, tmp_path):
    def task():
        if (tmp_path / "started").exists():
            return "again"
        subprocess.run(["sh", "-c", f"touch {tmp_path}/started; exec sleep 600"], check=True)

    def end_a_fork():
        reader, writer = multiprocessing.Pipe()
        if not (child := os.fork()):
            writer.send("up")
            time.sleep(30)
            os._exit(0)
        reader.recv()
        os.kill(child, signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    with Client(start(nodes=2, launcher=LAUNCHER, n_workers=1)) as client:
        assert client.submit(end_a_fork).result() == -signal.SIGTERM
        pid = client.submit(os.getpid).result()
        future = client.submit(task)
        wait_until((tmp_path / "started").exists)
        signal_the_node(pid)
        assert future.result() == "again"
