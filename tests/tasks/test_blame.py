"""Who is to blame when a worker dies."""

import os
import signal
import time
from types import SimpleNamespace

import dask.array
import dask.config
import pytest
from distributed import Client, KilledWorker

from jobqueue_core.batch.explain import Evidence
from jobqueue_core.tasks.deaths import death_of


def test_a_task_that_kills_its_workers_is_still_blamed_and_its_neighbours_are_not(start):
    with dask.config.set({"distributed.scheduler.allowed-failures": 1}):
        cluster = start(n_workers=1, cores=3, processes=1)
    with Client(cluster) as client:
        neighbours = client.map(time.sleep, [2, 2], pure=False)
        with pytest.raises(KilledWorker):
            client.submit(os._exit, 1).result(60)
        assert client.gather(neighbours) == [None, None]


def test_a_worker_that_dask_had_to_kill_did_not_run_out_of_memory():
    event = {"action": "restart-workers", "workers": ["tls://silent"]}
    scheduler = SimpleNamespace(get_events=lambda topic: [(0, event)] if topic == "all" else [])
    for address, of_memory in (("tls://silent", False), ("tls://other", True)):
        ws = SimpleNamespace(address=address, pid=7, memory_limit=1, metrics={}, versions={})
        assert death_of(scheduler, ws, Evidence(killed=frozenset({7}))).of_memory is of_memory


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
