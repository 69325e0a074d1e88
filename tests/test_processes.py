"""The one entry point of the processes that we start."""

import json
import re
import subprocess
import sys

from jobqueue_core.batch.configure import configure
from jobqueue_core.recovery.ledger import Ledger


def run(*arguments, **more):
    """By the name that watchdogs, queued jobs and other hosts know. It must never change."""
    argv = [sys.executable, "-X", "importtime", "-m", "jobqueue_core.processes", *arguments]
    done = subprocess.run(argv, capture_output=True, text=True, **more)
    assert not re.search(r"(?m)\| +distributed$", done.stderr)  # None of these needs it.
    return done


def test_a_watchdog_finds_its_work():
    template = configure("local", {})
    ledger = Ledger.of(template.pool_id)
    ledger.create(template, "mine")
    assert run("watchdog", ledger.path).returncode == 0
    assert Ledger.all() == []


def test_a_request_from_another_host_is_answered():
    request = {"name": "mine", "host": "login", "method": "is_running", "arguments": []}
    assert run("answer", input=json.dumps(request)).stdout.endswith('{"value": false}\n')


def test_a_monitor_says_why_it_cannot_go_on(tmp_path):
    run("monitor", tmp_path)
    assert "Cannot run the scheduler_job" in (tmp_path / "ending.json").read_text()


def test_a_process_of_a_later_release_is_named():
    assert "has no process 'newer'" in run("newer").stderr
