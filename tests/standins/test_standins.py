"""The heart of the live suite, on stand-ins for the schedulers that no package offers."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest
import queues

from jobqueue_core.testing import LiveSuite

COMMANDS = {
    "lsf": "bsub bjobs bkill lsid bparams",
    "pbs": "qsub qstat qdel qselect",
    "cobalt": "qsub qstat qdel",
}
CHOSEN = ("three_jobs_compute", "cancelled_from_outside", "refusal")


class TestStandIn(LiveSuite):
    @pytest.fixture(autouse=True, params=COMMANDS)
    def _install(self, request, tmp_path, monkeypatch):
        self.scheduler, self.state = request.param, tmp_path
        self.options = {"scheduler_host": "127.0.0.1"}
        program = [sys.executable, str(Path(__file__).with_name("standin.py")), self.scheduler]
        for command in COMMANDS[self.scheduler].split():
            (tmp_path / command).write_text(
                f'#!/bin/sh\nexec {shlex.join(program)} {command} "$@"\n'
            )
            (tmp_path / command).chmod(0o700)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.setenv("STANDIN_STATE", str(tmp_path))

    def in_queue(self, cluster, job_ids):
        jobs = (json.loads(path.read_text()) for path in self.state.glob("*.json"))
        return queues.count("local", [pid for job in jobs for pid in job["pids"].values()])


for name in dir(LiveSuite):
    if name.startswith("test_") and not any(part in name for part in CHOSEN):
        setattr(TestStandIn, name, None)
