"""Read errors that pass, and file systems whose locks hold on one host only."""

import errno
import fcntl
import os
import socket
import threading
from pathlib import Path

import pytest

from jobqueue_core import JobFailedError, JobState, Status, make_cluster
from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.detached import claims
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.on_this_host import OnThisHost
from jobqueue_core.detached.scheduler_job.followed_job import FollowedJob
from jobqueue_core.detached.scheduler_job.monitor import Monitor
from jobqueue_core.options.sources import Config
from jobqueue_core.testing import wait_until


@pytest.fixture
def files(monkeypatch):
    monkeypatch.setattr("jobqueue_core.host.folder._PAUSES", (0, 0))
    files = ClusterFiles.of("mine")
    files.create()
    return files


def fail(monkeypatch, folder, times, then=lambda: None, code=errno.ESTALE):
    """The next looks at any file in this folder."""
    left = [times]

    def failing(method):
        def look(path, *args, **keywords):
            if path.parent == folder and left[0]:
                left[0] -= 1
                if not left[0]:
                    then()
                raise OSError(code, os.strerror(code))
            return method(path, *args, **keywords)

        return look

    for name in ("read_bytes", "stat", "lstat"):
        monkeypatch.setattr(Path, name, failing(getattr(Path, name)))
    return left


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO, errno.EMFILE])
def test_a_record_that_cannot_be_read_is_asked_for_again_and_is_never_missing(
    files, monkeypatch, code
):
    files.write(Record.CONTACT, {"host": "here"})
    left = fail(monkeypatch, files.path, 2, code=code)
    assert files.read(Record.CONTACT) == {"host": "here"}
    left[0] = 99
    assert not files.lacks(Record.CONTACT)
    for ask in files.read, files.has:
        with pytest.raises(OSError, match=os.strerror(code)):
            ask(Record.CONTACT)


def test_a_monitor_keeps_to_its_job_through_read_errors(files, monkeypatch):
    monkeypatch.setattr("jobqueue_core.detached.scheduler_job.monitor.TICK", 0)
    for record in Record.ORDER, Record.OWNER, Record.CONTACT:
        files.write(record, {})
    files.write(Record.JOB, {"pool_id": "0000aaaa", "id": "1"})
    monitor = Monitor(files, UserOptions("local", {"scheduler_job": {}}, Config()))
    left = fail(monkeypatch, files.path, 50, then=files.ask_to_stop)
    monitor._follow()
    assert left == [0]


@pytest.fixture
def on_host(files, monkeypatch):
    """Lustre's localflock: each host has locks of its own."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(claims, "_BETWEEN_LOOKS", 0.01)

    def on_host(name):
        monkeypatch.setattr(socket, "gethostname", lambda: name)
        return claims.vacancy(files.path, lambda: False)

    return on_host


def test_of_two_hosts_that_both_find_the_name_free_only_one_gets_it(on_host):
    with on_host("login1") as first, on_host("login2") as second:
        assert (first.claim(), second.claim()) == (True, False)


def test_a_process_on_another_host_counts_while_it_shows_signs_of_life(on_host, files, monkeypatch):
    with on_host("login1") as first:
        first.claim()
    done = threading.Event()

    def live():
        while not done.wait(0.01):
            (files.path / "process.lock").touch()

    (process := threading.Thread(target=live)).start()
    with on_host("login2") as second:
        done.set()
        process.join()
        assert second is None
    monkeypatch.setattr(claims, "_DEAD_AFTER", 0.1)
    with on_host("login2") as second:
        assert second.claim()


def test_one_poll_that_leaves_out_a_queued_scheduler_job_does_not_end_it(files):
    job = {"pool_id": "0000aaaa", "id": "1", "was_seen": True, "submitted_at": 0}
    files.write(Record.JOB, job)
    monitor = FollowedJob(files, UserOptions("local", {"scheduler_job": {}}, Config()), Record.JOB)
    for status in None, Status(JobState.PENDING), None:
        monitor._judge(status, serves=False)
    with pytest.raises(JobFailedError, match="has left the queue"):
        monitor._judge(None, serves=False)


def test_a_process_that_was_taken_for_dead_claims_its_name_again(on_host, files, monkeypatch):
    monkeypatch.setattr(claims, "_BETWEEN_TOUCHES", 0.01)
    with on_host("login1") as vacancy:
        vacancy.claim()
        monkeypatch.setattr("sys.stdin", vacancy.lock)
        with claims.held_by_this_process(files.path):
            claims._claim(files.path, 2, "(nobody)")
            wait_until(lambda: claims._latest(files.path) == (3, "login1"))


def test_a_cluster_is_stopped_over_its_connection_if_no_file_can_be_written(monkeypatch):
    def read_only(files):
        raise OSError(errno.EROFS, "Read-only file system")

    cluster = make_cluster("local", name="mine", detach=True, dashboard_address="127.0.0.1:0")
    monkeypatch.setattr(ClusterFiles, "ask_to_stop", read_only)
    cluster.shutdown()
    wait_until(lambda: not OnThisHost("mine").is_running())
