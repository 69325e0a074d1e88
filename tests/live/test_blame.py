"""A task that exceeds its job's memory, on a real Slurm."""

import time

import pytest
from distributed import Client, KilledWorker

from jobqueue_core import (
    make_cluster,
)

pytestmark = pytest.mark.testbed("slurm")


def test_a_task_that_exceeds_its_jobs_memory_fails_at_the_second_job():
    def hog():
        data = b"x" * 400 * 2**20
        time.sleep(100)
        return len(data)

    options = {"memory": "300MiB", "nanny": False, "n_workers": 1, "poll_interval": 1}
    with make_cluster("slurm", **options) as cluster, Client(cluster) as client:
        with pytest.raises(KilledWorker, match=r"exceeding its job's memory .*Raise memory="):
            client.submit(hog).result(150)
        assert [job.state for job in cluster.jobs].count("failed") == 2
