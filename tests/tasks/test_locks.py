"""Locks that are held when a job ends."""

from concurrent.futures import ThreadPoolExecutor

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


def test_nor_does_one_that_asked_for_either_of_two_locks_get_in_the_way(start, caplog):
    with dask.config.set({"distributed.scheduler.locks.lease-timeout": "1s"}):
        cluster = start(n_workers=1)
    with Client(cluster) as client:
        client.submit(lambda: MultiLock(["a", "c"]).acquire()).result()
        first = MultiLock(["b"])
        first.acquire()
        locks = cluster.scheduler.extensions["multi_locks"]
        with ThreadPoolExecutor() as threads:
            either = threads.submit(MultiLock(["a", "b"], client).acquire, timeout=60, num_locks=1)
            wait_until(lambda: locks.events)
            first.release()
            assert either.result()
            waiter = threads.submit(MultiLock(["c"], client).acquire, timeout=60)
            kill_jobs(cluster)
            assert waiter.result()
        assert client.submit(abs, -1).result(60) == 1
    assert "Internal error" not in caplog.text
