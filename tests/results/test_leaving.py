"""What happens at the moment when a worker leaves, or was to leave."""

import math
import threading
import time

from distributed import Client, wait
from parked import counting, files_in, give_up_jobs, is_on_a_worker, is_parked, kill_jobs

from jobqueue_core.testing import wait_until


def test_a_task_that_ends_during_parking_is_parked_too(start, tmp_path):
    def say_and_wait(said, awaited):
        (tmp_path / said).touch()
        while not (tmp_path / awaited).exists():
            time.sleep(0.05)

    class SlowToWrite:
        def __reduce__(self):
            say_and_wait("writing", "ended")
            return int, ()

    cluster = start(n_workers=1)
    with Client(cluster) as client:
        wait(first := client.submit(SlowToWrite))
        second = client.submit(say_and_wait, "begun", "writing")
        wait_until((tmp_path / "begun").exists)
        cluster.scale(0)
        wait(second, timeout=60)
        (tmp_path / "ended").touch()
        wait_until(lambda: all(job.ended_at for job in cluster.jobs))
        assert (is_parked(cluster, first), is_parked(cluster, second)) == (True, True)


def test_a_worker_that_could_not_retire_keeps_no_stale_copy(start):
    with Client(start(n_workers=1)) as client:
        held = [client.submit(lambda: threading.Lock()), client.submit(str, "old", key="x")]
        wait(held)
        assert not client.retire_workers(list(client.nthreads()))
        del held[1]
        wait_until(lambda: not is_on_a_worker(client, "x"))
        assert client.submit(str, "new", key="x").result(60) == "new"


def test_queued_tasks_take_the_place_of_those_that_lose_their_input(start, tmp_path):
    cluster = start(n_workers=1, park_directory=tmp_path / "park")
    with Client(cluster) as client:
        scattered = client.scatter(1)
        wait_until(lambda: is_parked(cluster, scattered))
        give_up_jobs(cluster)
        files_in(tmp_path / "park")[0].unlink()
        doomed = [client.submit(abs, scattered, pure=False, priority=1) for _ in range(2)]
        others = client.map(counting(tmp_path), range(20))
        cluster.scale(1)
        wait(others, timeout=60)
        assert [each.status for each in doomed] == ["cancelled"] * 2


def test_the_tasks_of_a_job_that_is_killed_while_it_drains_run_again(start, tmp_path, monkeypatch):
    def until_told(name):
        (tmp_path / name).touch()
        while not (tmp_path / "told").exists():
            time.sleep(0.05)
        return name

    monkeypatch.setattr("jobqueue_core.tasks.blame._SETTLED_AFTER", math.inf)
    cluster = start(n_workers=2)
    with Client(cluster) as client:
        client.wait_for_workers(2)
        futures = client.map(until_told, ["a", "b"])
        wait_until(lambda: (tmp_path / "a").exists() and (tmp_path / "b").exists())
        cluster.scale(1)
        wait_until(lambda: len(cluster.scheduler.running) == 1)
        kill_jobs(cluster)
        (tmp_path / "told").touch()
        assert [each.result(60) for each in futures] == ["a", "b"]
