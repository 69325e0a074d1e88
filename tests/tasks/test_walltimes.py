"""Work that no job lasts long enough for."""

import time

import dask.array
import dask.config
import pytest
from distributed import Client, worker_client

from jobqueue_core import JobFailedError
from jobqueue_core.testing import wait_until


@pytest.fixture(autouse=True)
def _tasks_stay_where_they_are_sent():
    settings = {"work-stealing": False, "worker-saturation": "inf"}
    with dask.config.set({f"distributed.scheduler.{k}": v for k, v in settings.items()}):
        yield


def test_a_task_that_no_job_outlives_fails_with_the_pool_to_add(start):
    cluster = start(walltime="12s", drain_margin="4s", n_workers=1)
    with Client(cluster) as client:
        with pytest.raises(
            JobFailedError, match=r'walltime of 12 s, after \d+ s.*"walltime": "1m"'
        ):
            client.submit(time.sleep, 600).result()
        assert cluster.report().tasks["sleep"].runs <= 3


def test_one_that_is_cut_short_moves_to_a_longer_pool(start, caplog):
    cluster = start(pools={"short": {"walltime": "10s"}, "long": {"walltime": "10m"}})
    for pool in ("short", "long"):
        cluster.adapt(pool=pool, maximum_jobs=1, interval="100ms")
    with Client(cluster) as client:
        client.submit(time.sleep, 10).result()
        kind = cluster.report().tasks["sleep"]
    assert (kind.runs, kind.repeats) == (2, 1)
    assert kind.advice == ('walltime="1m" or more, for the 1 that had to move',)
    assert "moves to pool 'long'" in caplog.text


@pytest.mark.parametrize(("children", "walltime", "most_starts"), [(12, "30s", 1), (24, "12s", 9)])
def test_a_task_that_starts_tasks_finishes_across_a_drain(
    start, tmp_path, children, walltime, most_starts
):
    def parent():
        (tmp_path / f"start-{time.time()}").touch()
        with worker_client() as client:
            return len(
                client.gather(client.map(time.sleep, [0.7 + n / 1e4 for n in range(children)]))
            )

    cluster = start(walltime=walltime, drain_margin="22s" if most_starts == 1 else None)
    cluster.adapt(maximum_jobs=1)
    with Client(cluster) as client:
        assert client.submit(parent).result() == children
        wait_until(lambda: not cluster.scheduler.tasks)
    assert (most_starts > 1) < len(list(tmp_path.glob("start-*"))) <= most_starts


def test_three_generations_without_progress_stop_the_cluster(start, caplog):
    cluster = start(walltime="12s", drain_margin="4s", park_limit=0, overlap=False, n_workers=1)
    with Client(cluster) as client:
        total = client.submit(len, client.map(time.sleep, [0.2] * 200, pure=False))
        with pytest.raises(JobFailedError, match=r"3 generations .* park_limit=0"):
            total.result()
    assert caplog.text.count("of results (") == 1
