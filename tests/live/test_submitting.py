"""What a real Slurm or Grid Engine is asked, and what it answers."""

import logging
import subprocess

import pytest
import queues
from distributed import Client

from jobqueue_core import SubmitError
from jobqueue_core.testing import wait_until

pytestmark = pytest.mark.testbed("slurm", "sge")
slurm_only = pytest.mark.testbed("slurm")
LATER = {"slurm": "--begin=now+1hour", "sge": "-a 203712312359"}


def warnings(caplog):
    """Whether a wait lasts long enough to be explained depends on the machine."""
    ours = (r for r in caplog.records if r.name == "jobqueue" and r.levelno >= logging.WARNING)
    return [r.message for r in ours if not r.message.startswith("Waiting for workers")]


def commands(caplog, program):
    return [r for r in caplog.records if r.getMessage().startswith(f"Running {program} ")]


@slurm_only
def test_a_refusal_is_asked_once(start, caplog):
    caplog.set_level(logging.DEBUG, "jobqueue.commands")
    cluster = start(memory="9TB", arrays=False)
    cluster.adapt(minimum_jobs=50, interval="10ms")
    with (
        Client(cluster) as client,
        pytest.raises(SubmitError, match="node configuration is not avail"),
    ):
        client.submit(abs, 1).result()
    assert len(commands(caplog, "sbatch")) == 1


def test_an_array_beyond_the_sites_maximum_is_split(start, scheduler, caplog):
    cluster = start(max_array_size=5000, job_extra_directives=LATER[scheduler])
    cluster.scale(jobs=1100)
    wait_until(lambda: len(cluster.jobs) == 1100)
    assert (queues.count(scheduler), warnings(caplog)) == (1100, [])


def test_an_ordinary_wait_shows_its_reason(start, scheduler, caplog):
    cluster = start(gpus=4, processes=1, n_workers=2, job_script_prologue="sleep 600")
    words = {"slurm": "Resources", "sge": "gpu"}[scheduler]
    wait_until(lambda: [j for j in cluster.jobs if j.state == "pending" and words in j.reason])
    assert not warnings(caplog)


@slurm_only
def test_submitting_from_inside_a_job(start, monkeypatch):
    outer = {"SLURM_MEM_PER_NODE": "99999", "SLURM_ARRAY_TASK_ID": "7", "SLURM_NTASKS": "9"}
    for name, value in {**outer, "SQUEUE_PARTITION": "short", "SBATCH_TIMELIMIT": "9-0"}.items():
        monkeypatch.setenv(name, value)
    cluster = start(n_workers=1, cores="auto", job_extra_directives=["--mem-per-cpu=500M", "-c 3"])
    cluster.wait_for_workers(1)
    (worker,) = cluster.scheduler_info["workers"].values()
    assert (worker["nthreads"], worker["memory_limit"]) == (3, 1500 * 2**20)


@slurm_only
def test_awkward_text_arrives_intact(start):
    text = "é a'b\"c#d%j$HOME\\"
    cluster = start(n_workers=1, job_name=text, job_extra_directives="--hold")
    (job,) = wait_until(lambda: cluster.jobs)
    assert queues.run(f"squeue -h -j {job.id} -o %j") == f"{text}-{cluster.name}-1\n"
    script = start(account=text[2:], job_extra_directives="--hold").job_script()
    job_id = subprocess.check_output(["sbatch", "--parsable"], input=script, text=True).strip()
    assert (
        queues.run(f"squeue -h -j {job_id} -o %a; scancel {job_id}").lower()
        == f"{text[2:].lower()}\n"
    )
