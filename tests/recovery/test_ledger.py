import dataclasses
import errno
import importlib
import json
import os
import sys
import time

import pytest

from jobqueue_core import (
    Failure,
    JobqueueError,
    Result,
    hookimpl,
)
from jobqueue_core.batch.configure import configure
from jobqueue_core.batch.request import JobRequest
from jobqueue_core.host import folder
from jobqueue_core.jobscript.script import Contact
from jobqueue_core.recovery.ledger import Entry, Ledger
from jobqueue_core.recovery.orphans import OrphanCleanup
from jobqueue_core.recovery.recorded import RecordedClient
from jobqueue_core.recovery.watchdog import Watchdog
from jobqueue_core.testing import wait_until


class Site:
    """A cluster's files, and a Slurm that answers from a list."""

    def __init__(self, monkeypatch):
        self.ran, self.answers = [], []
        template = configure("slurm", {"job_name": "w", "walltime": "2h"}, self.execute, "0000aaaa")
        self.ledger = Ledger.of("0000aaaa")
        self.ledger.create(template, "mine")
        template.folder.create(template.folder.logs)
        self.client = RecordedClient(template, self.ledger, Contact())
        monkeypatch.setattr(JobRequest, "run", lambda _, command: self.execute(command, 0))

    def execute(self, command, timeout):
        self.ran.append((str(command), self.ledger.entries()))
        answer = self.answers.pop(0)
        return Result(0, answer) if isinstance(answer, str) else answer


@pytest.fixture
def site(monkeypatch):
    return Site(monkeypatch)


def fill_the_disk(monkeypatch, after=0):
    calls = iter(range(after))

    def fsync(descriptor):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_submission_is_written_down_before_it_is_made(site):
    site.answers = ["15\n"]
    site.client.submit("0000aaaa-1", 3)
    assert site.ran[0][1] == [Entry("0000aaaa-1", 3, ())]
    assert site.ledger.entries() == [Entry("0000aaaa-1", 3, ("15",))]
    assert site.ledger.request().job().walltime_minutes == 120


def test_the_watchdog_sees_the_job_as_plugins_adjusted_it():
    class Reroute:
        @hookimpl
        def adjust_job(self, job):
            return dataclasses.replace(job, queue="routed", cores=4)

    ledger = Ledger.of("0000bbbb")
    ledger.create(configure("slurm", {"queue": "asked", "plugins": [Reroute()]}), "mine")
    job = ledger.request().job()
    assert (job.queue, job.cores) == ("routed", 4)


@pytest.mark.parametrize("inherited", [None, "/the/sites/own"])
def test_the_watchdog_has_our_import_path_and_its_commands_do_not(tmp_path, monkeypatch, inherited):
    """Cobalt's and Flux's commands run on a Python of their own, which ours would break."""
    seen = tmp_path / "seen"
    (tmp_path / "only_on_our_path.py").write_text(
        "from jobqueue_core import Command, hookimpl\n"
        "class Plugin:\n"
        "    @hookimpl\n"
        "    def cancel(self):\n"
        f"        return Command(['sh', '-c', 'echo ${{PYTHONPATH-None}} >$0', {str(seen)!r}])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "only_on_our_path", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if inherited:
        monkeypatch.setenv("PYTHONPATH", inherited)
    plugin = importlib.import_module("only_on_our_path").Plugin()
    ledger = Ledger.of("0000cccc")
    ledger.create(configure("slurm", {"plugins": [plugin]}), "mine")
    ledger.write("0000cccc-1", 1, ["7"])
    Watchdog(ledger).release()
    wait_until(lambda: not ledger.path.exists())
    assert seen.read_text() == f"{inherited}\n"


def test_on_a_full_disk_nothing_is_submitted(site, monkeypatch):
    fill_the_disk(monkeypatch)
    answer = site.client.submit("0000aaaa-1", 1)
    assert (answer.failure, site.ran) == (Failure.REFUSED, [])
    assert "No space left" in answer.message


@pytest.mark.parametrize("mishap", ["full disk", "torn write"])
def test_a_job_whose_id_was_not_stored_is_found_and_cancelled(site, monkeypatch, mishap):
    if mishap == "full disk":
        fill_the_disk(monkeypatch, after=2)
    site.answers = ["15\n", "15|c|w-0000aaaa-1\n16|c|w-0000bbbb-1\n", ""]
    assert site.client.submit("0000aaaa-1", 1).element_ids == ("15",)
    if mishap == "torn write":
        (site.ledger.path / "0000aaaa-1.1.job").write_text('{"ids": ["1')
    assert OrphanCleanup(site.ledger).once(verify=False)
    assert site.ran[-1][0] == "scancel 15"
    assert not site.ledger.path.exists()


def test_an_id_that_was_reused_is_left_alone(site):
    site.answers = ["15\n", "15|c|somebody else's\n", Result(1)]
    site.client.submit("0000aaaa-1", 1)
    assert OrphanCleanup(site.ledger).once(verify=True)
    assert not [command for command, _ in site.ran if "scancel" in command]


def test_an_outage_leaves_the_ledger_whole(site):
    site.answers = ["15\n", Result(8, "", "Unable to contact slurm controller")]
    site.client.submit("0000aaaa-1", 1)
    assert not OrphanCleanup(site.ledger).once(verify=False)
    assert site.ledger.entries() == [Entry("0000aaaa-1", 1, ("15",))]


def test_a_later_format_is_refused_not_misread(site):
    path = site.ledger.path / "cluster.json"
    assert json.loads(path.read_text())["format"] == 1
    path.write_text('{"format": 2}')
    with pytest.raises(JobqueueError, match="format 2"):
        site.ledger.request()


def test_a_damaged_ledger_is_named(site):
    (site.ledger.path / "cluster.json").write_text('{"format": 1, "scheduler": "slurm"}')
    with pytest.raises(JobqueueError, match="0000aaaa cannot be read: it lacks 'name'"):
        site.ledger.owner()


def test_only_old_logs_of_closed_clusters_are_pruned(tmp_path):
    old, live, recent = (folder.Folder.of(digit * 8, tmp_path) for digit in "123")
    for each in (old, live, recent):
        each.create(each.logs)
    old.revoke_all()
    recent.revoke_all()
    (tmp_path / "jobqueue-results").mkdir()
    for path in (old.path, live.path, tmp_path / "jobqueue-results"):
        os.utime(path, (0, time.time() - 15 * 86400))
    recent.prune_neighbours()
    assert {path.name[9:] for path in tmp_path.iterdir()} == {"22222222", "33333333", "results"}


def test_a_log_tail_is_bounded_and_holds_no_terminal_codes(tmp_path):
    (tmp_path / "a.out").write_bytes(b"line\n" * 10**5 + b"\x1b[2Jend\xff")
    path, tail = folder.Folder(tmp_path).tail_of(tmp_path / "a.log")
    assert (path.name, tail[-16:]) == ("a.out", "line\n\\x1b[2Jend\ufffd")
    assert len(tail.replace("\\x1b", "?")) <= folder.LOG_TAIL_BYTES


def test_keys_that_cannot_be_removed_keep_the_ledger_for_another_try(monkeypatch):
    template = configure("local", {})
    ledger = Ledger.of(template.pool_id)
    ledger.create(template, "mine")
    template.folder.create(template.folder.logs)

    def read_only(path, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", read_only)
        assert not template.folder.revoke_all()
        assert not OrphanCleanup(ledger).once(verify=True)
    assert Ledger.all() == [ledger]
    assert OrphanCleanup(ledger).once(verify=True)
    assert (Ledger.all(), template.folder.run.exists()) == ([], False)


@pytest.mark.parametrize("failing", ["os.listdir", "pathlib.Path.read_bytes"])
def test_a_ledger_that_cannot_be_read_is_kept_for_another_try(site, monkeypatch, failing):
    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    site.answers = ["15\n", "15|c|w-0000aaaa-1\n", ""]
    site.client.submit("0000aaaa-1", 1)
    cleanup = OrphanCleanup(site.ledger)
    with monkeypatch.context() as patch:
        patch.setattr(failing, stale)
        assert not cleanup.once(verify=False)
    assert site.ledger.entries() == [Entry("0000aaaa-1", 1, ("15",))]


def test_a_passing_error_before_a_submission_is_no_refusal(site, monkeypatch):
    def stale(descriptor):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(os, "fsync", stale)
    assert (site.client.submit("0000aaaa-1", 1).failure, site.ran) == (Failure.OUTAGE, [])
