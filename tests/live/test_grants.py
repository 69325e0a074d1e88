"""What a real scheduler says that a job held, and when."""

import os
import time

import pytest
from distributed import Client

from jobqueue_core.batch.client import BatchClient
from jobqueue_core.testing import wait_until

# For each scheduler, a request, and the cores that its test bed grants for it.
REQUESTS = {
    "slurm": ({"exclusive": True}, 64),
    "sge": ({"job_extra_directives": "-pe smp 3"}, 3),
    "htcondor": ({"job_extra_directives": {"request_cpus": 3}}, 3),
    "oar": ({"exclusive": True}, 32),
}


@pytest.mark.testbed(*REQUESTS)
def test_the_script_and_the_statuses_agree_with_what_was_granted(start, scheduler, monkeypatch):
    monkeypatch.setenv("TZ", "XYZ-5")  # For the scheduler's commands alone.
    request, cores = REQUESTS[scheduler]
    before = time.time()
    cluster = start(n_workers=1, **request)
    batch = BatchClient(cluster._pools[0].template)
    with Client(cluster) as client:
        assert client.submit(os.getenv, "JOBQUEUE_GRANTED").result().startswith(f"{cores}+")
    job_id = cluster.jobs[0].id

    def status():
        return batch.poll([job_id]).get(job_id) or batch.history([job_id]).get(job_id)

    running = status()
    assert (running.cores, running.ended_at) == (cores, None)
    cluster.scale(0)
    wait_until(lambda: (found := status()) and found.ended_at)
    ended = status()
    assert ended.cores == cores
    assert before - 1 <= ended.started_at.timestamp() <= ended.ended_at.timestamp() <= time.time()
