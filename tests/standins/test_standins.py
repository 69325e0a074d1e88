"""The heart of the live suite, on stand-ins for the schedulers that no package offers."""

import json

import pytest
import queues
from standins.install import COMMANDS, install_standin

from jobqueue_core.testing import LiveSuite

CHOSEN = ("three_jobs_compute", "cancelled_from_outside", "refusal", "bystander")


class TestStandIn(LiveSuite):
    @pytest.fixture(autouse=True, params=COMMANDS)
    def _install(self, request, tmp_path, monkeypatch):
        self.scheduler, self.state = request.param, tmp_path
        self.options = {"scheduler_host": "127.0.0.1"}
        for name, value in install_standin(self.scheduler, tmp_path).items():
            monkeypatch.setenv(name, value)

    def in_queue(self, cluster, job_ids):
        jobs = (json.loads(path.read_text()) for path in self.state.glob("*.json"))
        return queues.count("local", [pid for job in jobs for pid in job["pids"].values()])


for name in dir(LiveSuite):
    if name.startswith("test_") and not any(part in name for part in CHOSEN):
        setattr(TestStandIn, name, None)
