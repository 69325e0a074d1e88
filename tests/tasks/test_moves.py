"""Moves between pools, where they meet large data, shuffles, other moves and tasks' children."""

import functools
import os
import signal
import time
from collections import Counter
from contextlib import nullcontext

import dask.array
import numpy
import pytest
from distributed import Client, KilledWorker, get_worker, wait, worker_client

from jobqueue_core import JobFailedError
from jobqueue_core.testing import wait_until

MIB = 2**20
SMALL = {"memory": "400MiB", "n_workers": 1}


@pytest.fixture
def needing():
    """A task that returns its worker's limit in MiB, as under ``ulimit``."""

    def run(number, mib=0, seconds=0):
        if (limit := get_worker().memory_manager.memory_limit // MIB) < mib:
            raise MemoryError
        time.sleep(seconds)
        return limit

    return run


@pytest.fixture
def sized():
    class Sized:
        """Dask takes it for this large."""

        def __init__(self, mib):
            self.mib = mib

        def __sizeof__(self):
            return self.mib * MIB

    return Sized


@pytest.fixture
def two_pools(start):
    cluster = start(pools={"small": SMALL, "large": {"memory": "2GiB"}})
    cluster.adapt(pool="large", maximum_jobs=1, interval="100ms")
    cluster.wait_for_workers(1)
    return cluster


def give_up_large_jobs(cluster):
    cluster.scale(0, pool="large")
    wait_until(lambda: all(job.ended_at for job in cluster.jobs if job.pool == "large"))


def test_a_large_result_is_not_given_to_a_small_worker_and_its_readers_move(two_pools, sized):
    def limit(number, large):
        return get_worker().memory_manager.memory_limit // MIB

    with Client(two_pools) as client:
        wait(large := client.submit(sized, 500, resources={"MEMORY": 1e9}))
        give_up_large_jobs(two_pools)
        assert list(client.who_has(large)[large.key]) == [two_pools.scheduler_address]
        two_pools.adapt(pool="large", maximum_jobs=1, interval="100ms")
        queued = client.map(limit, range(30), large=large)
        with_needs = client.map(limit, range(30, 34), large=large, resources={"CORES": 1})
        assert set(client.gather([*queued, *with_needs])) == {2048}


def test_tasks_that_share_a_large_input_still_run_side_by_side(start, sized, tmp_path):
    def meet(number, large):
        (tmp_path / f"{number}.began").touch()
        wait_until(lambda: len(list(tmp_path.glob("*.began"))) == 4)

    large = {"memory": "2GiB", "cores": 4, "processes": 1, "n_workers": 1}
    cluster = start(pools={"small": {"memory": "1GiB", "n_workers": 1}, "large": large})
    with Client(cluster) as client:
        shared = client.submit(sized, 1100, resources={"MEMORY": 2e9})
        assert client.gather(client.map(meet, range(4), large=shared)) == [None] * 4


def test_without_a_disk_a_large_result_still_goes_to_a_smaller_worker(start, sized):
    cluster = start(
        pools={"small": SMALL, "large": {"memory": "2GiB", "n_workers": 1}}, park_limit=0
    )
    with Client(cluster) as client:
        client.wait_for_workers(2)
        wait(large := client.submit(sized, 150, resources={"MEMORY": 1e9}))
        give_up_large_jobs(cluster)
        assert large.result(timeout=60).mib == 150


@pytest.mark.parametrize("park_limit", ["1GiB", 0])
def test_an_output_of_a_p2p_rechunk_moves_or_fails_with_its_own_error(start, needing, park_limit):
    cluster = start(pools={"small": SMALL, "large": {"memory": "2GiB"}}, park_limit=park_limit)
    cluster.adapt(pool="large", maximum_jobs=1, interval="100ms")
    cluster.wait_for_workers(1)
    values = numpy.arange(64).reshape(8, 8)
    columns = dask.array.from_array(values, (1, 8)).rechunk((8, 1), method="p2p")
    result = columns.map_blocks(lambda block: block + 0 * needing(0, 600), meta=values[:0, :0])
    with Client(cluster), nullcontext() if park_limit else pytest.raises(MemoryError):
        assert (result.compute() == values).all()


def test_a_kind_comes_back_when_its_pool_is_scaled_to_nothing(two_pools, needing):
    with Client(two_pools) as client:
        wait(moved := client.map(needing, range(3), mib=600))
        give_up_large_jobs(two_pools)
        assert set(client.gather(client.map(needing, range(10)))) == {400}
        assert client.gather(moved) == [2048] * 3


def test_a_task_does_not_fail_for_what_only_others_of_its_kind_needed(start, needing):
    large = {"memory": "2GiB", "walltime": "12s"}
    cluster = start(pools={"long": SMALL | {"walltime": "10m"}, "large": large})
    cluster.adapt(pool="large", maximum_jobs=1, interval="100ms")
    with Client(cluster) as client:
        wait(moved := client.map(needing, range(3), mib=600))
        assert client.submit(needing, 3, seconds=12).result() == 400
        assert all(each.status == "finished" for each in moved)


def test_one_outlier_does_not_take_its_kind_to_the_largest_pool(start, needing):
    pools = {"small": SMALL, "middle": {"memory": "1GiB"}, "huge": {"memory": "4GiB"}}
    cluster = start(pools=pools)
    for pool in ("middle", "huge"):
        cluster.adapt(pool=pool, maximum_jobs=1, interval="100ms")
    with Client(cluster) as client:
        wait(usual := client.map(needing, range(20), mib=600))
        assert client.submit(needing, 20, 2000).result() == 4096
        cluster.scale(1, pool="middle")
        cluster.scale(1, pool="huge")
        more = functools.partial(client.map, needing, range(20), mib=600, seconds=0.05, pure=False)
        wait_until(lambda: 1024 in client.gather(more()))
        assert 1024 in client.gather(usual)


def test_a_parent_moves_for_its_own_memory_error_and_not_for_its_childs(two_pools, needing):
    def parent(own, its_childs):
        with worker_client() as client:
            client.submit(needing, 0, its_childs).result()
        return needing(1, own)

    with Client(two_pools) as client:
        with pytest.raises(MemoryError):
            client.submit(parent, 0, 9000).result()
        assert two_pools.report().tasks["parent"].runs == 1
        give_up_large_jobs(two_pools)
        two_pools.adapt(pool="large", maximum_jobs=1, interval="100ms")
        assert client.submit(parent, 600, 0).result() == 2048


def test_a_parent_that_runs_out_of_memory_itself_fails_alone(start):
    def parent():
        with worker_client() as client:
            client.submit(abs, -1).result()
        held = b"x" * (500 * MIB)
        time.sleep(60)
        return len(held)

    cluster = start(memory="400MiB", cores=2, processes=1, n_workers=2)
    with Client(cluster) as client:
        client.wait_for_workers(2)
        hog, others = client.submit(parent), client.map(time.sleep, [4] * 6, pure=False)
        with pytest.raises(KilledWorker):
            hog.result()
        assert client.gather(others) == [None] * 6


def test_parents_that_must_each_run_alone_still_get_their_children(start, tmp_path):
    def parent(number):
        (tmp_path / f"{number}.began").touch()
        if not (tmp_path / "died").exists():
            wait_until(lambda: len(list(tmp_path.glob("*.began"))) == 2)
            if number:
                wait_until(lambda: False, 250)
            (tmp_path / "died").touch()
            held = b"x" * (500 * MIB)
            time.sleep(len(held))
        with worker_client() as client:
            return [
                client.submit(time.sleep, 0.5, pure=False).result() for _ in range(3)
            ] and number

    cluster = start(memory="400MiB", cores=2, processes=1, n_workers=1)
    with Client(cluster) as client:
        assert client.gather(client.map(parent, range(2))) == [0, 1]


def test_a_parent_whose_children_have_random_keys_is_not_started_for_ever(start, tmp_path):
    def parent():
        (tmp_path / f"start-{time.time()}").touch()
        with worker_client() as client:
            children = []
            while True:
                children.append(client.submit(time.sleep, 0.2, pure=False))
                children[-1].result()

    cluster = start(walltime="10s")
    cluster.adapt(maximum_jobs=1)
    with Client(cluster) as client, pytest.raises(JobFailedError, match=r"parent.*walltime"):
        client.submit(parent).result()
    assert len(list(tmp_path.glob("start-*"))) <= 8


def test_a_task_with_needs_leaves_a_busy_worker_for_a_new_one(start, tmp_path):
    def plain():
        (tmp_path / "began").touch()
        wait_until((tmp_path / "may-end").exists, 250)

    cluster = start(memory="500MiB", n_workers=1)
    with Client(cluster) as client:
        long = client.submit(plain)
        wait_until((tmp_path / "began").exists)
        with_needs = client.submit(abs, -1, resources={"MEMORY": 1e8})
        wait_until(lambda: Counter(map(len, client.processing().values())) == {2: 1})
        cluster.scale(2)
        assert (with_needs.result(timeout=120), long.done()) == (1, False)
        (tmp_path / "may-end").touch()


def test_a_task_is_not_held_for_a_worker_that_was_restarted_after_its_job_left(
    start, tmp_path, monkeypatch
):
    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return "done"

    monkeypatch.setattr("jobqueue_core.tasks.blame._SETTLED_AFTER", 3600)
    cluster = start(memory="400MiB", n_workers=1)
    with Client(cluster) as client:
        client.wait_for_workers(1)
        first = set(cluster.scheduler.workers)
        future = client.submit(die_once)
        wait_until(lambda: first.isdisjoint(cluster.scheduler.workers))
        cluster.scale(0)
        wait_until(lambda: cluster.jobs[0].ended_at)
        cluster.scale(1)
        assert future.result(timeout=120) == "done"
