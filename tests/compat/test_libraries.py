"""Programs and libraries that reach further into dask-jobqueue than its constructor."""

import json
import os
import subprocess
import sys

import dask.config
import pytest
from distributed import Client
from jobqueue_slurm import SLURMCluster

from jobqueue_core import ConfigError, cluster_classes
from jobqueue_core.compat.defaults import add_config_defaults
from jobqueue_core.testing import Bench, wait_until

LocalCluster = cluster_classes(__name__, LocalCluster="local")("LocalCluster")
HERE = {"scheduler_host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
SHOW_CONFIG = "\nimport dask, json; print(json.dumps(dask.config.get('jobqueue')))"
LIBRARY = """
import importlib.util, sys, pytest, jobqueue_core
sys.modules["jobqueue_oar"] = None  # It is not installed.
jobqueue_core.replace_dask_jobqueue()
jobqueue_core.replace_dask_jobqueue()

import dask_jobqueue.local, jobqueue_pbs, jobqueue_slurm
from dask_jobqueue import HTCondorCluster, JobQueueCluster, LSFCluster, OARCluster, SGECluster
from dask_jobqueue.slurm import SLURMCluster, SLURMJob, SLURMRunner

assert importlib.util.find_spec("dask_jobqueue")
assert dask_jobqueue.SLURMCluster is SLURMCluster is jobqueue_slurm.SLURMCluster
assert dask_jobqueue.MoabCluster is jobqueue_pbs.MoabCluster
assert issubclass(dask_jobqueue.local.LocalCluster, JobQueueCluster)

class Mine(SLURMJob):
    submit_command = "mine"

with pytest.raises(jobqueue_core.ConfigError, match="cannot be made by itself"):
    Mine()
with pytest.raises(jobqueue_core.ConfigError, match="names no scheduler"):
    JobQueueCluster(cores=1)
with JobQueueCluster(job_cls=Mine, dashboard_address=None) as cluster:
    assert "#SBATCH" in cluster.job_script()
from dask_jobqueue.runner import BaseRunner, Role
"""


def run(code, home):
    """In a process of its own, because importing dask-jobqueue writes a file and sets defaults."""
    argv = [sys.executable, "-W", "error::UserWarning", "-c", code]
    done = subprocess.run(argv, env={"HOME": str(home)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_one_call_gives_a_library_our_classes_and_the_defaults_that_it_reads(tmp_path):
    ours = json.loads(run(LIBRARY + SHOW_CONFIG, tmp_path))
    assert os.listdir(tmp_path) == [".local"]  # The cluster's state, and no config file.
    late = (
        """
import dask_jobqueue, jobqueue_core, jobqueue_slurm, pytest
assert dask_jobqueue.SLURMCluster.__module__ == "dask_jobqueue.slurm"
"""
        + SHOW_CONFIG
        + """
with pytest.warns(UserWarning, match="already imported"):
    jobqueue_core.replace_dask_jobqueue()
from dask_jobqueue.slurm import SLURMCluster
assert SLURMCluster is jobqueue_slurm.SLURMCluster
"""
    )
    assert ours == json.loads(run(late, tmp_path))


def test_the_changed_import_alone_sets_the_defaults(monkeypatch):
    monkeypatch.setattr(dask.config, "defaults", list(dask.config.defaults))
    assert dask.config.get("jobqueue") == {}
    cluster_classes(__name__, SGECluster="sge")("SGECluster")  # As `from ... import` does.
    assert dask.config.get("jobqueue.sge.walltime") == "00:30:00"


@pytest.mark.filterwarnings("error")
def test_the_defaults_change_no_job_and_no_value_of_the_users(monkeypatch):
    monkeypatch.setattr(dask.config, "defaults", list(dask.config.defaults))
    schedulers = ("local", "slurm", "pbs", "moab", "lsf", "sge", "oar", "htcondor")
    dask.config.set({"jobqueue.htcondor.job_extra_directives": ["a = b"]})
    before = [Bench(scheduler).script for scheduler in schedulers]
    add_config_defaults()
    assert [Bench(scheduler).script for scheduler in schedulers] == before
    dask.config.get("jobqueue.slurm.job-extra-directives").append("-C big")
    assert Bench("slurm").header[-1] == "#SBATCH -C big"


def test_older_ways_to_scale_and_to_look_at_jobs():
    with LocalCluster(poll_interval=0.5, **HERE) as cluster:
        cluster.scale_up(1)
        wait_until(lambda: cluster.workers)
        assert [job.job_id for job in cluster.workers.values()] == [cluster.jobs[0].id]
        cluster.scale(None)
        assert cluster.n_workers == 0


def test_bounds_that_fit_no_whole_job_are_rounded():
    with SLURMCluster(
        cores=4, processes=4, memory="4GB", submit_command="false", **HERE
    ) as cluster:
        with pytest.warns(UserWarning, match="Keeping to the maximum"):
            adaptive = cluster.adapt(minimum=10, maximum=10, interval="1h")
        assert (adaptive.minimum, adaptive.maximum) == (8, 8)
        with pytest.warns(UserWarning, match="Allowing one job"):
            adaptive = cluster.adapt(minimum=1, maximum=2)
        assert (adaptive.minimum, adaptive.maximum) == (4, 4)
        with pytest.raises(ConfigError, match="above the maximum"):
            cluster.adapt(minimum=10, maximum=9)
        assert cluster.adapt(minimum_memory="0GB").minimum == 0


def test_setting_an_option_on_a_cluster_names_the_right_way(recwarn):
    with SLURMCluster(**HERE) as cluster:
        cluster.name, cluster.note = "mine", "anything"
        assert not recwarn
        with pytest.warns(UserWarning, match="Pass queue= when you make the cluster"):
            cluster.queue = "x"


def test_a_script_submitted_by_hand_brings_workers_that_are_left_alone(tmp_path):
    script = tmp_path / "job.sh"
    with LocalCluster(**HERE) as cluster, Client(cluster) as client:
        script.write_text(cluster.job_script())
        jobs = [subprocess.Popen(["bash", script]) for _ in range(2)]
        client.wait_for_workers(2)
        cluster.scale(0)
        assert sum(client.gather(client.map(abs, range(-3, 0)))) == 6
        assert (cluster.jobs, [job.poll() for job in jobs]) == ([], [None, None])
    assert [job.wait(60) for job in jobs] == [0, 0]
    assert subprocess.run(["bash", script], timeout=60).returncode == 0  # It is no longer wanted.
