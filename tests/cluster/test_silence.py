"""Workers that send no heartbeat."""

import ctypes

import dask.config
from distributed import Client

from jobqueue_core.cluster import driver, silence


def test_a_task_may_hold_pythons_lock_for_longer_than_dask_allows(
    start, tmp_path, monkeypatch, caplog
):
    def solve():
        with (tmp_path / "runs").open("a") as runs:
            runs.write("x")
        return ctypes.PyDLL(None).sleep(24)

    monkeypatch.setattr(driver, "_BETWEEN_LOOKS_FOR_SILENCE", 0.5)
    monkeypatch.setattr(silence, "_SILENT_AFTER", 1)
    monkeypatch.setattr(silence, "_EXCUSED_SHOWS_AS", 2)
    with dask.config.set({"distributed.scheduler.worker-ttl": "10s"}):
        cluster = start(n_workers=1)
    with Client(cluster) as client:
        assert (client.submit(solve).result(), (tmp_path / "runs").read_text()) == (0, "x")
    assert caplog.text.count("It is left to run") == 1
