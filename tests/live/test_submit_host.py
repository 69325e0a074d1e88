"""Submitting through ssh, to a real Slurm."""

import os
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import queues
from distributed import Client
from login_node import Login

from jobqueue_core import (
    ConfigError,
    JobFailedError,
    JobqueueError,
    connect,
    make_cluster,
)
from jobqueue_core.testing import wait_until

pytestmark = pytest.mark.testbed("slurm")


@pytest.fixture
def login(tmp_path, monkeypatch):
    login = Login(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setitem(queues.LISTINGS, "slurm", ("/usr/bin/squeue -h -r -o %i", r"^\d"))
    assert not shutil.which("sbatch")
    yield login
    login.cut()


def test_a_laptop_runs_its_cluster_over_there_and_attaches_again_after_a_cut(login, caplog):
    options = {"submit_host": "login1", "detach": True, "n_workers": 1, "name": "far"}
    cluster = make_cluster("slurm", **options)
    with Client(cluster.scheduler_address) as client:
        client.publish_dataset(answer=client.submit(abs, -42))
        assert client.get_dataset("answer").result() == 42
    (job,) = cluster.jobs
    assert job.log_path.is_relative_to(login.home)
    with urllib.request.urlopen(cluster.dashboard_link.replace("/status", "/jobs")) as page:
        assert f"<td>{job.id}</td>" in page.read().decode()
    login.cut()
    wait_until(lambda: "connection to the cluster 'far' is lost" in caplog.text)
    with pytest.raises(JobqueueError, match="Cannot reach submit_host='login1'"):
        make_cluster("slurm", **options)
    login.start()
    with pytest.raises(ConfigError, match=r"Cannot run jobqueue on login1(?s:.*)Set python="):
        make_cluster("slurm", **options, python="/no/python")
    with make_cluster("slurm", **options) as cluster, Client(cluster) as client:
        assert client.get_dataset("answer").result() == 42
        assert [each.id for each in cluster.jobs] == [job.id]
    connect("far").close()
    assert (queues.count("slurm"), queues.keys_under(login.home)) == (0, [])


def test_remote_submission_computes_outlives_a_cut_and_leaves_nothing(login, caplog, state_home):
    with make_cluster(
        "slurm", submit_host="login1", poll_interval=1, n_workers=1, name="far"
    ) as cluster:
        with Client(connect("far")) as client:
            assert client.submit(abs, -1).result() == 1
            assert login.logins == 1
            assert cluster.jobs[0].log_path.is_relative_to(login.home)
            login.cut()
            cluster.scale(2)
            wait_until(lambda: "connection to login1 failed" in caplog.text)
            assert client.submit(abs, -2).result() == 2
            login.start()
            cluster.wait_for_workers(2)
    assert [(job.state, job.exit_code) for job in cluster.jobs] == [("completed", 0)] * 2
    assert queues.count("slurm") == 0
    assert [*login.home.rglob("*.pem"), *state_home.rglob("*.pem")] == []


def test_remote_logs_explain_a_failure_and_host_keys_are_checked(login):
    options = {"job_script_prologue": "echo no module; exit 3", "replace": False, "n_workers": 1}
    with make_cluster("slurm", submit_host="login1", **options) as cluster:
        with pytest.raises(JobFailedError, match=r"(?s)exit code 3.*no module"):
            cluster.wait_for_workers(1)
    with pytest.raises(ConfigError, match="Host key verification failed"):
        make_cluster("slurm", submit_host="stranger")


def test_doctor_examines_the_remote_host(login):
    argv = [
        Path(sys.executable).with_name("jobqueue"),
        "doctor",
        "slurm",
        "--submit-host",
        "login1",
    ]
    done = subprocess.run([*argv, "--job-script-prologue", "true"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "/usr/bin/scancel on login1" in done.stdout
    assert f"the node sees {login.home}" in done.stdout
    assert "every line succeeded" in done.stdout


def test_remote_jobs_end_with_their_owner(login):
    argv = [Path(sys.executable).with_name("jobqueue"), "start", "slurm", "--submit-host", "login1"]
    argv += ["--jobs", "2", "--job-extra-directives", "--begin=now+1hour"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, start_new_session=True) as owner:
        next(line for line in owner.stdout if "pending" in line)
        assert queues.count("slurm") == 2
        os.killpg(owner.pid, signal.SIGKILL)
    wait_until(lambda: queues.count("slurm") == 0 and not queues.keys_under(login.home))
