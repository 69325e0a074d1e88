"""The scheduler-neutral suite, on `local` or on whatever --scheduler names."""

import os
import re

import pytest
import queues

from jobqueue_core.testing import LiveSuite, wait_until

CANNOT_ASK_FOR = {
    "cobalt": ["cores", "memory"],
    "drmaa": ["cores", "memory", "walltime"],
    "flux": ["memory"],
    "oar": ["memory"],  # The test bed's nodes have no property for it.
}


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

    @pytest.mark.testbed("pbs", "torque", "flux")
    def test_an_exclusive_job_is_granted_its_whole_node(self, start):
        cluster = self._with_workers(start(exclusive=True, **self._showing({})), 1)
        status, log = self._status(cluster), cluster.jobs[0].log_path
        (reported,) = wait_until(lambda: re.findall(r"in_all=(\d+)", log.read_text()))
        assert status.cores == int(reported) > 1
        assert abs(status.started_at.timestamp() - cluster.jobs[0].started_at.timestamp()) < 20
        assert status.ended_at is None

    def in_queue(self, cluster, job_ids):
        # Only on a test bed are all the jobs in the queue ours.
        if self.scheduler == "local" or "TESTBED_DIR" in os.environ:
            return queues.count(self.scheduler, job_ids)
        return super().in_queue(cluster, job_ids)
