"""Submitting through ssh, to a real Slurm."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import queues
from distributed import Client
from login_node import Login

from jobqueue_core import (
    Command,
    ConfigError,
    JobFailedError,
    JobqueueError,
    connect,
    make_cluster,
)
from jobqueue_core.host.ssh import Ssh
from jobqueue_core.host.tunnel import Tunnel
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


FOR_LOGGING_IN = [
    "RemoteCommand tmux attach",
    "RequestTTY force",
    "SessionType none",
    "StdinNull yes",
    "ForkAfterAuthentication yes",
    "PermitLocalCommand yes",
    "LocalCommand echo Hello",
    "LocalForward 127.0.0.1:%(taken)s 127.0.0.1:%(taken)s",
    "ExitOnForwardFailure yes",
]
SHARED = "ControlPath /run/ssh-%%C"


@contextlib.contextmanager
def tunnel_is_open(ssh, server):
    """It carries exactly what is sent, both ways, and passes on the end."""
    with contextlib.closing(Tunnel(ssh, f"127.0.0.1:{server.getsockname()[1]}")) as tunnel:
        with socket.create_connection(("127.0.0.1", tunnel.port), 20) as near:
            with server.accept()[0] as far:
                far.settimeout(20)
                yield
                near.sendall(b"\n~.\xff")
                far.sendall(far.recv(9))
                assert near.recv(9) == b"\n~.\xff"
            assert near.recv(9) == b""


@pytest.mark.parametrize("first", ["tunnel", "command"])
@pytest.mark.parametrize(
    ("sharing", "logins"),
    [
        (["ControlPersist yes"], 1),
        ([SHARED, "ControlMaster auto", "ControlPersist 10m"], 1),
        ([SHARED, "ControlMaster auto"], 1),
        ([SHARED, "ControlMaster yes", "ControlPersist 10m"], 3),
    ],
)
def test_commands_and_the_tunnel_work_with_a_config_for_logging_in(login, sharing, logins, first):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(20)
        ports = {"taken": server.getsockname()[1]}
        login.configure(*(line % ports for line in [*FOR_LOGGING_IN, *sharing]))
        ssh = Ssh("login1")

        def command():
            result = ssh.run(Command(["/bin/sh", "-c", "cat; exit 3"], stdin="a\nb"), 20)
            assert (result.returncode, result.stdout, result.stderr) == (3, "a\nb", "")

        if first == "command":
            command()
        with tunnel_is_open(ssh, server):
            command()
        if first == "tunnel":
            command()
    assert login.logins == logins


def test_a_command_ends_while_another_session_uses_the_connection_that_it_opened(login, tmp_path):
    login.configure(SHARED % (), "ControlMaster auto")
    ssh, joined = Ssh("login1"), tmp_path / "joined"
    with ThreadPoolExecutor() as threads, socket.create_server(("127.0.0.1", 0)) as server:
        command = threads.submit(ssh.shell, f"until [ -e {joined} ]; do sleep 0.1; done")
        wait_until(lambda: login.logins and ssh.must("echo up"))
        with tunnel_is_open(ssh, server):
            joined.touch()
            wait_until(command.done, 10)
            assert command.result().returncode == 0


@pytest.mark.parametrize("master", ["no", "yes", "auto"])
def test_the_connection_that_the_user_opened_is_joined(login, tmp_path, master):
    login.configure(SHARED % (), f"ControlMaster {master}", "ControlPersist 10m")
    subprocess.run(["ssh", "-o", "ControlMaster=yes", "login1", "true"], check=True)
    (tmp_path / "user").unlink()  # As a second factor, which we cannot give.
    assert Ssh("login1").must("echo joined") == "joined\n"


def test_a_laptop_runs_its_cluster_over_there_and_attaches_again_after_a_cut(login, caplog):
    login.configure("RemoteCommand tmux attach", "RequestTTY yes", "ControlPersist yes")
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
    connect("far").shutdown()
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
