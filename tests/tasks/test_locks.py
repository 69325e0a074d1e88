"""Locks that are held when a job ends."""

import dask.config
from distributed import Client, Event, MultiLock
from parked import kill_jobs

from jobqueue_core.testing import wait_until


def test_a_multilock_is_freed_when_its_holder_and_its_waiters_have_gone(start):
    def work(number):
        with MultiLock(["a", "b"]):
            return Event("go on").wait() and number

    with dask.config.set({"distributed.scheduler.locks.lease-timeout": "1s"}):
        cluster = start(n_workers=1, cores=2, processes=1)
    with Client(cluster) as client, MultiLock(["mine"]):
        futures, locks = client.map(work, [1, 2]), cluster.scheduler.extensions["multi_locks"]
        wait_until(lambda: len(locks.requests) == 3)
        kill_jobs(cluster)
        Event("go on").set()
        assert [each.result(60) for each in futures] == [1, 2]
        assert not MultiLock(["mine"]).acquire(blocking=False)
