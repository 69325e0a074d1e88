"""For tests of clusters that rest, crash and resume."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import queues

from jobqueue_core.detached import status_of
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.recovery.ledger import Ledger
from jobqueue_core.testing import wait_until

LONG = 280


def cli(*arguments, code=0):
    argv = [Path(sys.executable).with_name("jobqueue"), *map(str, arguments)]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def rows_in_ps(name):
    return [row for row in json.loads(cli("ps", "--json")) if row["cluster"] == name]


def noting(folder):
    """A task that notes each of its runs."""

    def step(number, seconds=0):
        import time

        with (folder / "runs").open("a") as runs:
            runs.write(f"{number}\n")
        time.sleep(seconds)
        return number

    (folder / "runs").touch()
    step.runs = lambda: Counter(map(int, (folder / "runs").read_text().split()))
    return step


def until_status(name, condition):
    wait_until(lambda: condition(status_of(name)), LONG)
    return status_of(name)


def until_it_rests(name):
    return until_status(name, lambda status: status["state"] == "resting")


def rest(name):
    os.kill(ClusterFiles.of(name).read(Record.OWNER)["pid"], signal.SIGTERM)
    return until_it_rests(name)


def job_of(name):
    return (ClusterFiles.of(name).read(Record.JOB) or {}).get("id")


def kill_owner(name, *, with_watchdogs=True):
    """With them, as when the host goes down."""
    victims = [psutil.Process(ClusterFiles.of(name).read(Record.OWNER)["pid"])]
    for ledger in Ledger.all() if with_watchdogs else ():
        with contextlib.suppress(Exception):  # Another story's may be going.
            if ledger.facts()["name"] == name:
                victims[:0] = queues.processes_with(ledger.path)
    for process in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: _has_gone(victims[-1]))


def jobs_named(scheduler, name):
    """Of a cluster whose ``job_name`` is its name."""
    listing = {"slurm": "squeue -h -r -o %j", "sge": "qstat -xml -g d"}[scheduler]
    return [line for line in queues.run(listing).splitlines() if f"{name}-" in line]


def _has_gone(process):
    """Its main thread shows as dead while the others still hold its port and its lock."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True
