"""Pools and GPUs, on a real Slurm."""

import os
import time

import pytest
import queues
from distributed import Client

from jobqueue_core import (
    SubmitError,
    make_cluster,
)
from jobqueue_core.testing import wait_until

pytestmark = pytest.mark.testbed("slurm")
POOLS = {"cpu": {"cores": 2}, "gpu": {"cores": 2, "gpus": 2}}


def pools_of(cluster, live=False):
    return [job.pool for job in cluster.jobs if not (live and job.state.ended)]


def test_each_kind_of_work_grows_only_its_own_pool():
    with make_cluster("slurm", memory="2GiB", pools=POOLS) as cluster, Client(cluster) as client:
        for pool in POOLS:
            cluster.adapt(pool=pool, maximum_jobs=1, interval="100ms")
        client.gather(client.map(time.sleep, [0.05] * 200, pure=False))
        assert pools_of(cluster) == ["cpu"]
        wait_until(lambda: not pools_of(cluster, live=True))

        held = client.submit(os.getenv, "CUDA_VISIBLE_DEVICES", resources={"GPU": 1})
        assert held.result() in ("0", "1")
        client.wait_for_workers(2)
        assert pools_of(cluster) == ["cpu", "gpu"]
        assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["0", "1"]
        assert [w["resources"] for w in cluster.scheduler_info["workers"].values()] == [
            {"GPU": 1, "CORES": 1, "MEMORY": 2**30}
        ] * 2
        del held
        wait_until(lambda: not pools_of(cluster, live=True))
    assert queues.count("slurm") == 0


def test_workers_are_pinned_among_the_gpus_that_their_job_was_given():
    with make_cluster("slurm", gpus=2, n_workers=4) as cluster, Client(cluster) as client:
        client.wait_for_workers(4)
        assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == list("0123")


def test_one_pools_failure_stops_only_its_own_tasks():
    pools = {**POOLS, "gpu": {"gpus": 1, "queue": "nope"}}
    with make_cluster("slurm", pools=pools) as cluster, Client(cluster) as client:
        cluster.scale(jobs=1, pool="gpu")
        cluster.adapt(pool="cpu", maximum_jobs=1)
        with pytest.raises(SubmitError, match="Invalid partition"):
            client.submit(abs, -1, resources={"GPU": 1}).result()
        assert client.submit(abs, -2).result() == 2
