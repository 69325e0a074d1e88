"""The example of a scheduler behind HTTP, on a real slurmrestd."""

import logging
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import queues

from jobqueue_core import SubmitError
from jobqueue_core.testing import LiveSuite, wait_until

pytestmark = pytest.mark.testbed("slurm")
EXAMPLE = Path(__file__).parents[2] / "examples/jobqueue_slurmrest/jobqueue_slurmrest/plugin.py"
CHOSEN = ("three_jobs", "bystander", "refusal", "cores_and_memory", "its_gpu", "owner_is_killed")


@pytest.fixture(autouse=True)
def slurmrestd(install, tmp_path, monkeypatch):
    install(EXAMPLE.read_text(), "slurmrest")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    nobody = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    argv = [*nobody, "slurmrestd", "-a", "rest_auth/jwt", "-s", "v0.0.38", "127.0.0.1:6820"]
    security = "disable_unshare_sysv,disable_unshare_files"
    variables = os.environ | {"SLURM_JWT": "daemon", "SLURMRESTD_SECURITY": security}

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", 6820)) == 0

    with subprocess.Popen(argv, env=variables, stderr=subprocess.DEVNULL, cwd="/") as server:
        try:
            wait_until(listens)
            yield
        finally:
            server.kill()


class TestOverHttp(LiveSuite):
    scheduler = "slurmrest"
    gpu_options = {"gpus": 1}  # noqa: RUF012

    def in_queue(self, cluster, job_ids):
        return queues.count("slurm")

    def test_the_token_is_in_no_log_script_or_recording(self, start, caplog, tmp_path):
        caplog.set_level(logging.DEBUG, "jobqueue")
        cluster = self._with_workers(start(silence_logs="debug"), 1)
        record = [Path(sys.executable).with_name("jobqueue"), "record", "slurmrest"]
        recorded = subprocess.check_output(record, text=True)
        assert "SLURM_JWT=***" in recorded
        assert "Running curl" in caplog.text
        for text in (caplog.text, cluster.job_script(), recorded):
            assert not re.search(r"eyJ[\w-]+\.[\w-]+\.", text)  # How every such token starts.

    def test_the_plugins_own_words_for_a_refusal_are_kept(self, start):
        cluster = start(job_extra_directives=["colour = blue"])
        cluster.scale(jobs=1)
        with pytest.raises(SubmitError, match='slurmrestd says: Unknown key "colour"'):
            cluster.wait_for_workers(1)


for name in dir(LiveSuite):
    if name.startswith("test_") and not any(part in name for part in CHOSEN):
        setattr(TestOverHttp, name, None)
