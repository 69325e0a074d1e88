"""Test beds run side by side, and each numbers its jobs from 1. So they may share no folder."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.mark.testbed("sge")
def test_the_folder_that_is_deleted_at_a_jobs_end_is_inside_the_test_bed(tmp_path):
    log = tmp_path / "log"
    submit = ["qsub", "-sync", "y", "-j", "y", "-o", log]
    subprocess.run(submit, input='echo "$TMP"', text=True, check=True, timeout=120)
    assert Path(log.read_text().strip()).is_relative_to(os.environ["TESTBED_DIR"])
