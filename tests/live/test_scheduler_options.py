"""What only one scheduler has."""

import os
import re

import pytest
import queues
from distributed import Client

from jobqueue_core import Interruption, JobFailedError, JobState, SubmitError, make_cluster
from jobqueue_core.batch.client import BatchClient
from jobqueue_core.batch.configure import configure
from jobqueue_core.fleet import Cancel
from jobqueue_core.jobscript.script import Script
from jobqueue_core.testing import wait_until


@pytest.mark.testbed("htcondor")
@pytest.mark.parametrize("extra", [[], ["-spool"]])
def test_keys_travel_by_file_transfer_where_no_folder_is_shared(extra, state_home, monkeypatch):
    # To the job, the cluster's folder is a path that leads nowhere.
    render = Script.render
    monkeypatch.setattr(
        Script, "render", lambda *a: render(*a).replace(str(state_home), "/not/here")
    )
    options = {
        "job_extra_directives": {"should_transfer_files": "YES"},
        "submit_command_extra": extra,
    }
    with make_cluster("htcondor", cores=2, n_workers=2, poll_interval=1, **options) as cluster:
        with Client(cluster) as client:
            client.wait_for_workers(2)
            assert client.submit(lambda: os.stat("key.pem").st_mode & 0o777).result() == 0o600
    assert [(job.state, job.exit_code) for job in cluster.jobs] == [("completed", 0)]
    wait_until(lambda: queues.run("condor_q -af ClusterId") == "")


@pytest.mark.testbed("htcondor")
def test_a_failure_that_shows_as_a_hold_is_reported_and_removed():
    missing = {"should_transfer_files": "YES", "transfer_input_files": "/no/such.tar"}
    options = {"job_extra_directives": missing, "submit_command_extra": "-disable"}
    with make_cluster("htcondor", n_workers=1, poll_interval=1, **options) as cluster:
        with pytest.raises(JobFailedError, match=r"can never start: .*/no/such\.tar"):
            cluster.wait_for_workers(1)
        wait_until(lambda: queues.count("htcondor") == 0)


@pytest.mark.testbed("oar")
def test_memory_is_a_property_of_the_cores():
    options = {"cores": 2, "n_workers": 1, "memory_per_core_property_name": "memcore"}
    own = {"job_extra_directives": "-p host = 'oarnode'", "project": "a #b é"}
    with make_cluster("oar", memory="8GiB", **options, **own) as cluster:
        cluster.wait_for_workers(1)
    with make_cluster("oar", memory="9GiB", **options) as cluster:
        with pytest.raises(SubmitError, match="not enough resources"):
            cluster.wait_for_workers(1)


@pytest.mark.testbed("oar")
def test_a_job_that_oar_resubmits_is_followed_and_cancelled():
    batch = BatchClient(configure("oar", {}))
    submit = f"oarsub -d {os.environ['HOME']} -O /dev/null -E /dev/null -l /nodes=1"

    def submitted(words):
        return re.search(r"OAR_JOB_ID=(\d+)", queues.run(f"{submit} {words}"))[1]

    ours = submitted("-t besteffort -t idempotent 'sleep 600'")
    wait_until(lambda: batch.poll([ours])[ours].state is JobState.RUNNING)
    rival = submitted("'sleep 600'")
    wait_until(lambda: batch.poll([ours])[ours].state is JobState.PENDING)
    assert batch.poll([ours])[ours].interruption is Interruption.PREEMPTED
    assert batch.cancel(Cancel((ours, rival))) is None
    wait_until(lambda: queues.count("oar") == 0)
    assert batch.cancel(Cancel((ours,))) is None


@pytest.mark.testbed("drmaa")
def test_a_job_in_the_error_state_is_stuck():
    job_id = queues.run("qsub -terse -b y -wd /nowhere true").strip()
    batch = BatchClient(configure("drmaa", {}))
    wait_until(lambda: batch.poll([job_id])[job_id].state is JobState.STUCK)
    assert batch.cancel(Cancel((job_id,))) is None
    wait_until(lambda: queues.count("drmaa") == 0)


@pytest.mark.testbed("drmaa")
def test_the_native_specification_reaches_the_scheduler():
    with make_cluster(
        "drmaa", cores="auto", native_specification="-pe smp 10", n_workers=1
    ) as cluster:
        cluster.wait_for_workers(1)
        assert [w["nthreads"] for w in cluster.scheduler_info["workers"].values()] == [10]
    with make_cluster("drmaa", native_specification="-q nope", n_workers=1) as cluster:
        with pytest.raises(SubmitError, match='unknown queue "nope"'):
            cluster.wait_for_workers(1)
