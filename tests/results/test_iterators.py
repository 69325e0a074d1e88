"""Results that are used up as they are read, as some of a bag's are."""

import io
import itertools

import dask.bag
import pytest
from distributed import Client, get_worker
from parked import give_up_jobs, is_parked, kill_jobs

from jobqueue_core.testing import wait_until


@pytest.fixture
def slow_at_first(tmp_path):
    """The first run stops at its third element."""

    def passing(number):
        if number == 2 and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            wait_until(lambda: False, 250)
        return number

    passing.has_stopped = (tmp_path / "stopped").exists
    return passing


def test_a_bag_keeps_every_element_when_its_job_leaves_in_the_middle(start, slow_at_first, caplog):
    bag = dask.bag.from_sequence(range(12), npartitions=2).map(slow_at_first)
    cluster = start(n_workers=1)
    with Client(cluster):
        groups = bag.groupby(lambda number: number % 3, shuffle="tasks").persist()
        wait_until(slow_at_first.has_stopped)
        give_up_jobs(cluster)
        cluster.scale(1)
        assert sorted(n for _, numbers in groups.compute() for n in numbers) == list(range(12))
    assert "of results" not in caplog.text


def test_a_half_read_copy_on_another_worker_is_not_used(start, slow_at_first):
    cluster = start(n_workers=2)
    with Client(cluster) as client:
        client.wait_for_workers(2)
        numbers = client.submit(iter, list(range(6)))
        read = client.submit(lambda each: list(map(slow_at_first, each)), numbers)
        wait_until(slow_at_first.has_stopped)
        client.replicate(numbers)  # As a drain would.
        (reader,) = (address for address, keys in client.processing().items() if keys)
        client.restart_workers([reader])
        assert read.result() == list(range(6))


def test_one_whose_reader_moves_to_another_pool_is_made_again(start):
    def read(numbers):
        first = next(numbers)
        if get_worker().memory_manager.memory_limit < 2**30:
            raise MemoryError
        return [first, *numbers]

    pools = {"small": {"memory": "400MiB", "n_workers": 1}, "large": {"memory": "2GiB"}}
    cluster = start(pools=pools)
    cluster.adapt(pool="large", maximum_jobs=1, interval="100ms")
    with Client(cluster) as client:
        assert client.submit(read, client.submit(iter, [1, 2, 3])).result() == [1, 2, 3]


def test_one_that_nothing_has_read_is_parked(start):
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        client.publish_dataset(numbers=(numbers := client.submit(iter, [1, 2, 3])))
        wait_until(lambda: is_parked(cluster, numbers))
        kill_jobs(cluster)
        assert client.submit(list, numbers).result() == [1, 2, 3]


def test_one_that_is_only_wrapped_by_another_is_made_again_too(start, tmp_path):
    def read(numbers):
        first = next(numbers)
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise OSError
        return [first, *numbers]

    with Client(start(n_workers=1)) as client:
        inner = client.submit(iter, [1, 2, 3])
        assert client.submit(read, client.submit(map, abs, inner), retries=1).result() == [1, 2, 3]


@pytest.mark.parametrize("value", [io.BytesIO(b"abc"), itertools.repeat(1)], ids=["file", "other"])
def test_a_scattered_one_is_never_given_up(start, slow_at_first, value):
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        (scattered,) = client.scatter([value])
        reader = client.submit(lambda each: slow_at_first(2), scattered)
        wait_until(slow_at_first.has_stopped)
        reader.cancel()
        give_up_jobs(cluster)
        assert type(scattered.result()) is type(value)
