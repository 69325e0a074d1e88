"""What the Dask scheduler would keep for ever."""

import gc

import dask.array
import dask.config
from distributed import Client, span
from distributed.scheduler import WorkerState

from jobqueue_core.testing import wait_until


def test_old_spans_and_workers_are_forgotten(start, monkeypatch, caplog):
    def has_worker(address):
        gc.collect()
        return any(
            type(each) is WorkerState and each.address == address for each in gc.get_objects()
        )

    monkeypatch.setattr("jobqueue_core.cluster.histories._BETWEEN_REVIEWS", 0)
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
        (address,) = scheduler.workers
        cluster.scale(0)
        wait_until(lambda: address not in scheduler.get_events() and not has_worker(address))
    assert "initialized by task" not in caplog.text
