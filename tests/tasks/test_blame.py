"""Who is to blame when a worker dies."""

import os
import signal
import time

import dask.array
import dask.config
import pytest
from distributed import Client, KilledWorker


def test_a_task_that_kills_its_workers_is_still_blamed_and_its_neighbours_are_not(start):
    with dask.config.set({"distributed.scheduler.allowed-failures": 1}):
        cluster = start(n_workers=1, cores=3, processes=1)
    with Client(cluster) as client:
        neighbours = client.map(time.sleep, [2, 2], pure=False)
        with pytest.raises(KilledWorker):
            client.submit(os._exit, 1).result(60)
        assert client.gather(neighbours) == [None, None]


def test_a_task_that_exceeds_its_memory_says_so(start):
    def hog():
        data = b"x" * 500 * 2**20
        time.sleep(60)
        return len(data)

    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        cluster = start(n_workers=1, memory="400MiB")
    with Client(cluster) as client:
        with pytest.raises(KilledWorker, match=r"memory limit of 400.00 MiB. Raise memory="):
            client.submit(hog).result(60)
        with pytest.raises(KilledWorker, match=r"SIGKILL.*Raise memory="):
            client.submit(signal.raise_signal, signal.SIGKILL).result(60)
    assert len(cluster.jobs) == 1
