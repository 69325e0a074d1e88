"""A controller that is down or frozen, on a real Slurm or Grid Engine."""

import logging
import os
import subprocess
from pathlib import Path

import psutil
import pytest
import queues

from jobqueue_core import JobState
from jobqueue_core.testing import wait_until

pytestmark = pytest.mark.testbed("slurm", "sge")
slurm_only = pytest.mark.testbed("slurm")
LATER = {"slurm": "--begin=now+1hour", "sge": "-a 203712312359"}
DAEMONS = {"slurm": ("slurmctld.pid", "slurmctld"), "sge": ("qmaster/qmaster.pid", "sge_qmaster")}


class Controller:
    def __init__(self, scheduler):
        pid_file, self.program = DAEMONS[scheduler]
        self.process = psutil.Process(int(Path(os.environ["TESTBED_DIR"], pid_file).read_text()))
        self.probe = queues.LISTINGS[scheduler][0].split()

    def stop(self):
        self.process.terminate()
        wait_until(lambda: not self.process.is_running())

    def restore(self):
        if self.process.is_running():
            self.process.resume()
        elif self.program:
            subprocess.run([self.program], check=True, stdin=subprocess.DEVNULL)
            self.program = None
        wait_until(lambda: subprocess.run(self.probe, capture_output=True).returncode == 0)


@pytest.fixture
def controller(scheduler, start):
    controller = Controller(scheduler)
    yield controller
    controller.restore()


def warnings(caplog):
    """Whether a wait lasts long enough to be explained depends on the machine."""
    ours = (r for r in caplog.records if r.name == "jobqueue" and r.levelno >= logging.WARNING)
    return [r.message for r in ours if not r.message.startswith("Waiting for workers")]


def commands(caplog, program):
    return [r for r in caplog.records if r.getMessage().startswith(f"Running {program} ")]


def test_an_outage_warns_once_keeps_jobs_and_reaches_the_target_later(start, controller, caplog):
    cluster = start(n_workers=1, command_timeout=3)
    cluster.wait_for_workers(1)
    controller.stop()
    cluster.scale(2)
    wait_until(lambda: cluster._pools[0].fleet.summary().failed_searches)
    controller.restore()
    cluster.wait_for_workers(2)
    assert [job.state for job in cluster.jobs] == [JobState.RUNNING] * 2
    assert len(warnings(caplog)) == 1


@slurm_only
def test_a_submit_to_a_frozen_controller_is_neither_doubled_nor_lost(start, controller, caplog):
    cluster = start()
    controller.process.suspend()
    cluster.scale(jobs=2)
    wait_until(lambda: "Socket timed out" in caplog.text)
    controller.restore()
    cluster.wait_for_workers(2)
    wait_until(lambda: cluster.jobs)  # Their workers can connect before the search finds them.
    assert queues.count("slurm") == len(cluster.jobs) == 2
    assert "Found job" in cluster.get_logs()["Cluster"]


@pytest.mark.parametrize("body", ["exit 1", "echo 'It is 3 degrees outside'"])
def test_a_broken_status_command_kills_nothing(
    start, scheduler, caplog, monkeypatch, tmp_path, body
):
    caplog.set_level(logging.DEBUG, "jobqueue.commands")
    program = queues.LISTINGS[scheduler][0].split()[0]
    (tmp_path / program).write_text(f"#!/bin/sh\n{body}\n")
    (tmp_path / program).chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        cluster = start(n_workers=2, job_extra_directives=LATER[scheduler], poll_interval=0.1)
        wait_until(lambda: len(commands(caplog, program)) >= 5)
    assert [job.state for job in cluster.jobs] == [JobState.PENDING] * 2
    assert (queues.count(scheduler), len(warnings(caplog))) == (2, 1)


def test_closing_during_an_outage_says_so_and_cancels_later(start, scheduler, controller, caplog):
    cluster = start(n_workers=2, job_extra_directives=LATER[scheduler], command_timeout=3)
    wait_until(lambda: cluster.jobs)
    controller.stop()
    cluster.close()
    assert "goes on cancelling" in warnings(caplog)[-1]
    controller.restore()
    wait_until(lambda: queues.count(scheduler) == 0)
