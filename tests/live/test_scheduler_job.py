"""A cluster that runs in a batch job, on real schedulers."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import queues
from campaigns import until_status
from distributed import Client

from jobqueue_core import ConfigError, SubmitError, make_cluster
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.on_this_host import OnThisHost
from jobqueue_core.testing import wait_until

CALLER = """
from distributed import Client
from jobqueue_core import make_cluster
cluster = make_cluster({scheduler!r}, **{options!r})
client = Client(cluster)
client.publish_dataset(answer=client.submit(abs, -42))
client.get_dataset("answer").result()
print(*sorted(job.id for job in cluster.jobs), flush=True)
input()
"""


@pytest.mark.testbed("slurm", "sge")
def test_it_outlives_its_caller_and_leaves_no_job_when_it_is_killed(scheduler, state_home):
    pools = {"runs": {}, "waits": {"job_extra_directives": queues.HOLDS[scheduler]}}
    options = {"name": "mine", "n_workers": 1, "pools": pools, "scheduler_job": {"cores": 1}}
    argv = [sys.executable, "-c", CALLER.format(scheduler=scheduler, options=options)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as caller:
        job_ids = caller.stdout.readline().split()
        caller.kill()
    with make_cluster(scheduler, **options) as cluster, Client(cluster) as client:
        assert client.get_dataset("answer").result() == 42
        assert sorted(job.id for job in cluster.jobs) == job_ids
    assert (len(job_ids), queues.count(scheduler)) == (2, 3)
    # Or its job would be replaced.
    until_status("mine", lambda status: status["done"] and not status["has_work"])

    # As where a cgroup holds the job: the owner and its watchdogs die at the same moment.
    for process in queues.processes_with(f"{state_home}/ledger/"):
        process.kill()
    psutil.Process(ClusterFiles.of("mine").read(Record.OWNER)["pid"]).kill()
    wait_until(lambda: not OnThisHost("mine").answers())
    # At once, before anybody has noticed, the campaign can be resumed elsewhere.
    with make_cluster(scheduler, name="mine", detach=True) as cluster, Client(cluster) as client:
        assert client.get_dataset("answer").result() == 42
        cluster.shutdown()
    wait_until(lambda: queues.count(scheduler) == 0 and not queues.keys_under(state_home))


@pytest.mark.testbed("slurm")
def test_doctor_tries_it():
    argv = [Path(sys.executable).with_name("jobqueue"), "doctor", "slurm", "--json"]
    done = subprocess.run([*argv, "--scheduler-job", "{cores: 2}"], capture_output=True, text=True)
    steps = [(row["step"], row["ok"]) for row in json.loads(done.stdout)]
    assert steps[-3:] == [("cluster", True), ("workers", True), ("ending", True)], done.stdout
    assert (done.returncode, queues.count("slurm")) == (0, 0)


@pytest.mark.testbed("slurm")
def test_a_job_that_is_refused_or_cannot_submit_says_so():
    with pytest.raises(
        SubmitError, match=r"scheduler_job was not accepted(?s:.*)Invalid partition"
    ):
        make_cluster("slurm", scheduler_job={"queue": "nope"})
    no_sbatch = {"submit_command": "/login/only/sbatch", "scheduler_job": {"submit_command": ""}}
    with pytest.raises(ConfigError, match=r"cannot submit jobs(?s:.*)submit_host"):
        make_cluster("slurm", **no_sbatch)
    wait_until(lambda: queues.count("slurm") == 0)


@pytest.mark.testbed("slurm")
@pytest.mark.parametrize("how", [{"detach": True}, {"scheduler_job": {"cores": 1}}])
def test_it_can_be_stopped_when_the_disk_is_full(how, tmp_path, monkeypatch):
    queues.run(f"mount -t tmpfs -o size=4m,nr_inodes=200 small {tmp_path}")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    make_cluster("slurm", name="full", n_workers=1, **how).wait_for_workers(1)
    with pytest.raises(OSError, match="No space"):
        (tmp_path / "filler").write_bytes(bytes(5 * 2**20))
    with pytest.raises(OSError, match="No space"):
        [(tmp_path / str(number)).touch() for number in range(200)]
    subprocess.run([Path(sys.executable).with_name("jobqueue"), "stop", "full"], check=True)
    wait_until(lambda: queues.count("slurm") == 0 and not queues.keys_under(tmp_path))
    queues.run(f"umount --lazy {tmp_path}")
