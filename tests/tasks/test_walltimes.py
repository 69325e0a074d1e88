"""Work that no job lasts long enough for."""

import time

import dask.array
import dask.config
import pytest
from distributed import Client

from jobqueue_core import JobFailedError
from jobqueue_core.testing import wait_until


@pytest.fixture(autouse=True)
def _tasks_stay_where_they_are_sent():
    settings = {"work-stealing": False, "worker-saturation": "inf"}
    with dask.config.set({f"distributed.scheduler.{k}": v for k, v in settings.items()}):
        yield


def test_a_task_that_no_job_outlives_is_failed_whichever_pools_it_ran_in(start, caplog):
    cluster = start(walltime="12s", drain_margin="4s", pools={"a": {"n_workers": 1}, "b": {}})
    with Client(cluster) as client:
        future = client.submit(time.sleep, 600)
        wait_until(lambda: "starts again elsewhere" in caplog.text)
        cluster.scale(1, pool="b")
        cluster.scale(0, pool="a")
        with pytest.raises(JobFailedError, match="Raise walltime="):
            future.result()
    assert caplog.text.count("starts again elsewhere") == 2


def test_three_generations_without_progress_stop_the_cluster(start, caplog):
    cluster = start(walltime="12s", drain_margin="4s", park_limit=0, overlap=False, n_workers=1)
    with Client(cluster) as client:
        total = client.submit(len, client.map(time.sleep, [0.2] * 200, pure=False))
        with pytest.raises(JobFailedError, match=r"3 generations .* park_limit=0"):
            total.result()
    assert caplog.text.count("of results (") == 1
