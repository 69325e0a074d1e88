"""Workers whose task holds Python's lock, and so send no heartbeat."""

import ctypes

import dask.config
import pytest
from distributed import Client

from jobqueue_core import JobFailedError
from jobqueue_core.cluster import driver, silence

SHORT_LIMIT = {"distributed.scheduler.worker-ttl": "10s"}


@pytest.fixture
def solve(tmp_path, monkeypatch):
    def solve(seconds):
        with (tmp_path / "runs").open("a") as runs:
            runs.write("x")
        return ctypes.PyDLL(None).sleep(seconds)

    monkeypatch.setattr(driver, "_BETWEEN_LOOKS_FOR_SILENCE", 0.5)
    monkeypatch.setattr(silence, "_SILENT_AFTER", 1)
    monkeypatch.setattr(silence, "_EXCUSED_SHOWS_AS", 2)
    return solve


def test_it_may_do_so_for_longer_than_dask_allows(start, solve, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(silence, "_user_has_set_a_limit", lambda: False)
    with dask.config.set(SHORT_LIMIT), Client(start(n_workers=1)) as client:
        assert (client.submit(solve, 24).result(), (tmp_path / "runs").read_text()) == (0, "x")
    assert caplog.text.count("It is left to run") == 1


def test_one_that_is_too_long_for_a_job_fails(start, solve):
    with Client(cluster := start(walltime="25s")) as client:
        solving = client.submit(solve, 600)
        cluster.scale(1)
        with pytest.raises(JobFailedError, match="still running at its job's walltime"):
            solving.result()


def test_only_a_limit_of_the_users_own_is_kept_to():
    assert not silence._user_has_set_a_limit()
    with dask.config.set(SHORT_LIMIT):
        assert silence._user_has_set_a_limit()
