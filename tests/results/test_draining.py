"""A job that is given up while it holds what is hard to move."""

import time

import dask.array
import dask.config
import pytest
from distributed import Client, Event, fire_and_forget, wait, worker_client

from jobqueue_core.testing import wait_until


@pytest.fixture(autouse=True)
def _tasks_stay_where_they_are_sent():
    settings = {"work-stealing": False, "worker-saturation": "inf"}
    with dask.config.set({f"distributed.scheduler.{k}": v for k, v in settings.items()}):
        yield


def replace_first_job(cluster, client):
    old = list(cluster.scheduler.workers)
    cluster.scale(jobs=2)
    cluster.scale_down(cluster.jobs[0].workers)

    def has_paused(dask_worker):
        return dask_worker.status.name == "closing_gracefully"

    wait_until(lambda: all(client.run(has_paused, workers=old).values()))


def test_data_whose_only_copies_are_within_the_job_survives(start, tmp_path):
    class SlowToSend:
        def __sizeof__(self):
            return 50_000_000

        def __reduce__(self):
            (tmp_path / "sending").touch()
            while not (tmp_path / "let it arrive").exists():
                time.sleep(0.1)
            return str, ("arrived",)

    def hold(data, number):
        Event(f"began {number}").set()
        Event("go").wait()

    cluster = start(cores=2, memory="2GiB", n_workers=2, park_limit=0)
    with Client(cluster) as client:
        client.wait_for_workers(2)
        data = client.scatter("scattered", hash=False)
        for n, worker in enumerate(cluster.scheduler_info["workers"]):
            # With no result of their own to move, nothing else would hold the job back.
            fire_and_forget(client.submit(hold, data, n, workers=worker))
        assert all(Event(f"began {number}").wait(60) for number in (0, 1))
        # Not sooner: Dask drops a spare copy that no task uses, and it could not come back.
        client.run(lambda dask_worker, key=data.key: dask_worker.data.update({key: SlowToSend()}))
        queued = [client.submit(lambda data, n: n, data, n) for n in range(8)]
        wait_until(lambda: all(future.key in cluster.scheduler.tasks for future in queued))
        replace_first_job(cluster, client)
        Event("go").set()
        try:
            wait_until((tmp_path / "sending").exists)
            holders, began = list(cluster.scheduler.tasks[data.key].who_has), time.time()
            wait_until(lambda: any(ws.last_seen > began + 2 for ws in holders))  # They stay.
        finally:
            (tmp_path / "let it arrive").touch()
        wait_until(lambda: cluster.jobs[0].ended_at)
        assert client.gather([data, *queued]) == ["arrived", *range(8)]


def test_a_task_that_waits_for_its_children_finishes_where_it_is(start, tmp_path):
    def child(number):
        Event("began").set()
        Event("go").wait()
        return number

    def parent():
        with (tmp_path / "runs").open("a") as runs:
            runs.write("run\n")
        with worker_client() as client:
            return sum(client.gather(client.map(child, range(4))))

    cluster = start(n_workers=1)
    with Client(cluster) as client:
        total = client.submit(parent)
        assert Event("began").wait(60)
        replace_first_job(cluster, client)
        Event("go").set()
        assert total.result() == 6
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_task_whose_end_is_reported_late_does_not_run_again(start, tmp_path):
    def task():
        with (tmp_path / "runs").open("a") as runs:
            runs.write("run\n")
        Event("began").set()
        Event("go").wait()

    def hold_back_news(dask_worker):
        """As under load, when heartbeats overtake it on their own connection."""
        dask_worker.news = []
        dask_worker.batched_send = dask_worker.news.append

    def send_news(dask_worker):
        del dask_worker.batched_send
        for message in dask_worker.news:
            dask_worker.batched_send(message)

    cluster = start(n_workers=1)
    with Client(cluster) as client:
        future = client.submit(task)
        assert Event("began").wait(60)
        (old,) = cluster.scheduler.workers.values()
        replace_first_job(cluster, client)
        client.run(hold_back_news, workers=[old.address])
        Event("go").set()
        wait_until(lambda: not old.executing)
        ended = time.time()
        wait_until(lambda: old.last_seen > ended + 2 or not old.processing)
        assert old.processing
        client.run(send_news, workers=[old.address])
        future.result()
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_job_with_an_actor_goes_last_and_with_one_warning(start, caplog):
    cluster = start(n_workers=2)
    with Client(cluster) as client:
        client.wait_for_workers(2)
        wait(actor := client.submit(dict, actor=True))
        cluster.scale(jobs=1)
        wait_until(lambda: any(job.ended_at for job in cluster.jobs))
        assert actor.status == "finished"
        assert "actor" not in caplog.text
        (holder,) = [job for job in cluster.jobs if not job.ended_at]
        cluster.scale(jobs=2)
        cluster.scale_down(holder.workers)
        wait_until(lambda: sum(bool(job.ended_at) for job in cluster.jobs) == 2)
    assert caplog.text.count("holds Dask actors") == 1
    assert "Tried retiring" not in caplog.text
