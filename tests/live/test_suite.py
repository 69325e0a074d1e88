"""The scheduler-neutral suite, on `local` or on whatever --scheduler names."""

import os

import pytest
import queues

from jobqueue_core.testing import LiveSuite

CANNOT_ASK_FOR = {"flux": ["memory"], "cobalt": ["cores", "memory"]}


class TestLive(LiveSuite):
    @pytest.fixture(autouse=True)
    def _choose(self, scheduler, request):
        self.scheduler = scheduler
        self.options = dict(pair.split("=", 1) for pair in request.config.getoption("--option"))
        self.hold = queues.HOLDS.get(scheduler)
        self.has_queues = scheduler not in ("local", "htcondor", "drmaa")
        self.cannot_ask_for = CANNOT_ASK_FOR.get(scheduler, ())
        if scheduler == "cobalt":
            self.shortest_walltime = "5m"
        if "TESTBED_DIR" in os.environ and scheduler != "flux":
            # Our test beds have one node unless they are told otherwise, and few have GPUs.
            self.node_options = {"nodes": 2} if "TESTBED_NODES" in os.environ else None
            self.gpu_options = {"gpus": 1} if scheduler in ("slurm", "sge") else None

    def in_queue(self, cluster, job_ids):
        # Only on a test bed are all the jobs in the queue ours.
        if self.scheduler == "local" or "TESTBED_DIR" in os.environ:
            return queues.count(self.scheduler, job_ids)
        return super().in_queue(cluster, job_ids)
