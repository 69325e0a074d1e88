"""The Jobs page of a cluster on a real Slurm."""

import os
import subprocess

import pytest

from jobqueue_core import (
    make_cluster,
)
from jobqueue_core.testing import wait_until

pytestmark = pytest.mark.testbed("slurm")


def test_the_jobs_page_in_a_browser(tmp_path):
    hostile = "<script>document.title='owned'</script>"
    pools = {hostile: {}, "later": {"job_extra_directives": "--begin=now+1hour"}}
    with make_cluster("slurm", pools=pools, n_workers=1, poll_interval=1, name="<b>") as cluster:
        cluster.wait_for_workers(1)
        wait_until(lambda: any(job.reason == "BeginTime" for job in cluster.jobs))
        browser = ["chromium", "--headless", "--disable-gpu", "--disable-background-networking"]
        browser += ["--no-first-run", f"--user-data-dir={tmp_path}"] + ["--no-sandbox"] * (
            os.geteuid() == 0
        )
        link = cluster.dashboard_link.replace("/status", "/jobs")
        page = subprocess.run([*browser, "--dump-dom", link], capture_output=True, text=True).stdout
    assert "<title>Jobs of &lt;b&gt;</title>" in page
    assert "<script>" not in page
    for text in (
        "<td>BeginTime</td>",
        "<td>running</td>",
        'class="running" style=',
        "Core-hours",
        "<td>node1</td>",
        'class="navbar"',
        "<td>0:29:",
    ):
        assert text in page
