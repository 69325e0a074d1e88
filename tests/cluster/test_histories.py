"""What the Dask scheduler would keep for ever."""

import gc
import operator

import dask.array
import dask.config
from distributed import Client, Event, span, wait
from distributed.scheduler import TaskGroup, TaskState, WorkerState

from jobqueue_core.testing import wait_until


def test_old_spans_and_workers_are_forgotten(start, monkeypatch, caplog):
    def has_worker(address):
        gc.collect()
        return any(
            type(each) is WorkerState and each.address == address for each in gc.get_objects()
        )

    monkeypatch.setattr("jobqueue_core.cluster.histories._BETWEEN_REVIEWS", 0)
    monkeypatch.setattr("jobqueue_core.cluster.histories._KEPT", 1)
    monkeypatch.setattr("jobqueue_core.tasks.blame._SETTLED_AFTER", 0)
    short = {
        "distributed.diagnostics.computations.max-history": 2,
        "distributed.scheduler.events-cleanup-delay": "0s",
    }
    with dask.config.set(short), Client(cluster := start(n_workers=1)) as client:
        scheduler, rows = cluster.scheduler, dask.array.ones((4, 4), chunks=(1, 4))
        with span("mine"):
            assert rows.rechunk((4, 1), method="p2p", block_size_limit=1).sum().compute() == 16
        for number in range(5):
            assert client.submit(abs, -number).result() == number
            wait_until(lambda: not scheduler.tasks)
        spans = scheduler.extensions["spans"].spans
        wait_until(lambda: sorted(s.name[0] for s in spans.values()) == ["default"] * 2 + ["mine"])
        assert all(each.stop >= each.enqueued for each in list(spans.values()))
        (address,) = scheduler.workers
        cluster.scale(0)
        wait_until(lambda: address not in scheduler.get_events() and not has_worker(address))
    assert "initialized by task" not in caplog.text


def test_a_cluster_that_is_never_idle_forgets_old_groups_and_kinds(start, monkeypatch):
    def count(kind, name):
        gc.collect()
        return sum(type(each) is kind and name in repr(each) for each in gc.get_objects())

    def kinds_in(metrics):
        return {key[1] for key in list(metrics) if key[0] == "execute" and "run_" in key[1]}

    monkeypatch.setattr("jobqueue_core.cluster.histories._BETWEEN_REVIEWS", 0)
    monkeypatch.setattr("jobqueue_core.cluster.histories._KEPT", 5)
    with Client(cluster := start(n_workers=1, cores=2, processes=1)) as client:
        scheduler, busy = cluster.scheduler, client.submit(lambda: Event("over").wait())
        assert sum(client.gather(client.map(abs, range(4)))) == 6
        wait(client.submit(divmod, 1, 0))
        last = 0
        for number in range(30):  # Each is a kind, and its group refers to the one before.
            last = client.submit(operator.add, last, 1, key=f"run_{number}")
        assert last.result() == 30
        wait_until(lambda: "run_29" in kinds_in(scheduler.cumulative_worker_metrics))
        del last
        wait_until(lambda: len(scheduler.tasks) == 1 and len(scheduler.task_prefixes) == 6)
        wait_until(lambda: count(TaskGroup, "run_") <= 6 and not count(TaskState, "divmod"))
        assert "abs" in scheduler.task_prefixes
        (only,) = scheduler.extensions["spans"].spans.values()
        for metrics in (scheduler.cumulative_worker_metrics, only.cumulative_worker_metrics):
            assert len(kinds_in(metrics)) <= 5
        assert client.submit(abs, -1, key="run_0").result() == 1
        Event("over").set()
        assert busy.result()


def test_clients_and_datasets_that_have_gone_are_forgotten(start, monkeypatch):
    monkeypatch.setattr("jobqueue_core.cluster.histories._BETWEEN_REVIEWS", 0)
    soon = {"distributed.scheduler.events-cleanup-delay": "0s"}
    with dask.config.set(soon), Client(cluster := start()) as staying:
        scheduler = cluster.scheduler
        with Client(cluster) as client:
            client.publish_dataset(old=client.submit(abs, 1), plain=7)
            client.unpublish_dataset("old")
        wait_until(lambda: scheduler._broker._topics["print"].subscribers == {staying.id})
        wait_until(lambda: "published-old" not in scheduler.clients)
        assert staying.get_dataset("plain") == 7
        staying.unpublish_dataset("plain")
