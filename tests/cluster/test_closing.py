"""How a cluster ends, and what it leaves."""

import gc
import logging
import threading
import warnings
import weakref

import psutil
import pytest
from distributed import Client

import jobqueue_core
from jobqueue_core import (
    JobqueueError,
    make_cluster,
)
from jobqueue_core.testing import wait_until

NEVER_STARTS = {"job_script_prologue": "sleep 600"}


def test_a_forgotten_cluster_is_named_once_with_a_line_that_closes_it(start):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*still holds")
        start(name="empty")
        first = start(name="first", n_workers=1, **NEVER_STARTS)
    wait_until(lambda: first.jobs)
    with pytest.warns(UserWarning, match="still holds") as caught:
        start()
    (message,) = (str(each.message) for each in caught if "still holds" in str(each.message))
    assert f"'first' in this process still holds 1 job ({first.jobs[0].id})" in message
    assert "empty" not in message
    eval(message.rpartition("with: ")[2], {"jobqueue_core": jobqueue_core})
    wait_until(lambda: first.status.name == "closed")
    assert first.jobs[0].ended_at


def test_a_shutdown_from_afar_ends_the_jobs_and_replaces_none(start):
    cluster = start(n_workers=1)
    cluster.wait_for_workers(1)
    Client(cluster.scheduler_address, security=cluster.security).shutdown()
    wait_until(lambda: cluster.status.name == "closed")
    assert [job.state.ended for job in cluster.jobs] == [True]


def test_closing_leaves_no_thread_descriptor_or_file(start, state_home, caplog):
    def usage():
        return threading.active_count(), psutil.Process().num_fds()

    start().close()
    before = usage()
    for _ in range(5):
        start().close()
    wait_until(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))
    assert list(state_home.glob("*/*")) == []
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_folder_that_cannot_be_written_is_named(state_home):
    with pytest.raises(JobqueueError, match=r"/dev/null/x.*shared_temp_directory"):
        make_cluster("local", shared_temp_directory="/dev/null/x")
    assert not list(state_home.glob("ledger/*"))


def test_a_closed_cluster_is_freed(request):
    logging.disable()  # pytest keeps each record, and a traceback in one may hold the scheduler.
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    with (
        make_cluster("local", n_workers=1, dashboard_address=None) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        assert client.submit(abs, -1).result() == 1
        scheduler = weakref.ref(cluster.scheduler)
    del cluster, client
    wait_until(lambda: gc.collect() >= 0 and scheduler() is None)
