import contextvars
import os
import pty
import subprocess
import sys
import time

import pytest
from distributed import Client

from jobqueue_core import ConfigError, make_cluster
from jobqueue_core.testing import Bench, wait_until

NEVER_STARTS = {"job_script_prologue": "sleep 600"}


def test_a_pools_options_override_the_clusters_in_yaml_too(start, load_config):
    load_config(
        "jobqueue:\n  slurm:\n    queue: a\n    pools:\n"
        "      cpu:\n      big: {walltime: 12:00:00, queue: b}\n"
    )
    cluster = start("slurm", walltime="1h", account="x")
    assert all(line in cluster.job_script("cpu") for line in ("-p a\n", "-t 01:00:00", "-A x"))
    assert all(line in cluster.job_script("big") for line in ("-p b\n", "-t 12:00:00", "-A x"))
    for pool, words in ((None, "cpu, big"), ("bgi", "Did you mean 'big'")):
        with pytest.raises(ConfigError, match=words):
            cluster.scale(1, pool=pool)


@pytest.mark.parametrize(
    ("scheduler", "options", "words"),
    [
        ("slurm", {"pools": {"a": {"core": 1}}}, "Did you mean 'cores'"),
        ("slurm", {"pools": {"a": {"security": False}}}, "whole cluster"),
        ("slurm", {"pools": {"a": 4}}, "mapping of options"),
        ("slurm", {"resources": {"a b": 1}}, "plain names"),
        ("slurm", {"in_allocation": True}, "not inside a job"),
        ("sge", {"nodes": 2, "launcher": "mpirun"}, "not supported on Grid Engine"),
        ("htcondor", {"in_allocation": True}, "not supported on htcondor"),
        *(
            (name, {"nodes": 2}, "nodes=2")
            for name in ("local", "sge", "htcondor", "drmaa", "cobalt")
        ),
    ],
)
def test_what_cannot_be_is_refused_by_name(scheduler, options, words):
    with pytest.raises(ConfigError, match=words):
        make_cluster(scheduler, **options)


@pytest.mark.parametrize(
    ("scheduler", "texts"),
    [
        ("slurm", ["-N 3\n", "--cpus-per-task=4", "--nodes=3"]),
        ("lsf", ["-n 12\n", "span[ptile=4]", "blaunch -z"]),
        ("pbs", ["select=3:ncpus=4", "place=scatter", "pbsdsh -n "]),
        ("torque", ["nodes=3:ppn=4", "pbsdsh -u "]),
        ("oar", ["/nodes=3/core=4", "oarsh"]),
    ],
)
def test_several_nodes_in_each_schedulers_words(scheduler, texts):
    script = Bench(scheduler, nodes=3, cores=4).script
    assert [text for text in texts if text not in script] == []


def test_gpus_get_a_worker_each_unless_another_command_sees_to_them():
    assert "--nworkers 4 --nthreads 1" in (script := Bench("slurm", gpus=4).script)
    assert "--resources GPU=1 " in script
    assert "--resources GPU=4 " in Bench("slurm", gpus=4, processes=1).script
    script = Bench("slurm", gpus=4, worker_command="dask_cuda.cli").script
    assert ("--nworkers" in script, "--resources" in script) == (False, False)


def test_results_move_to_another_pool_before_theirs_goes(start):
    cluster = start(pools={"a": {"n_workers": 1}, "b": {"resources": {"disk": 2}}})
    cluster.adapt(pool="b", interval="100ms")
    with Client(cluster) as client:
        result = client.submit(os.getpid, resources={"disk": 1}, pure=False)
        pid = result.result()
        wait_until(lambda: [job for job in cluster.jobs if job.pool == "b" and job.ended_at])
        assert result.result() == pid


def test_the_notebook_view_is_escaped(start):
    cluster = start(pools={"<i>": {}}, name="<i>", n_workers=1, walltime="1h", **NEVER_STARTS)
    wait_until(lambda: cluster.jobs and cluster.jobs[0].deadline)
    html = cluster._repr_html_()
    assert all(text in html for text in ("&lt;i&gt;", "running", "Waited", "Time left"))
    assert "<i>" not in html + cluster._scaling_status()


WAITER = """
from jobqueue_core import make_cluster
with make_cluster("local", n_workers=1, job_script_prologue="sleep 2") as cluster:
    cluster.wait_for_workers(1)
"""


def test_progress_shows_on_a_terminal_and_not_in_a_pipe():
    piped = subprocess.run([sys.executable, "-c", WAITER], capture_output=True, check=True)
    assert piped.stdout + piped.stderr == b""
    screen, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", WAITER], stderr=terminal, check=True)
    assert b"0/1 workers, " in os.read(screen, 10_000)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize(
    "before",
    [
        lambda cluster: cluster.adapt(pool=["a", "b"], maximum_jobs=1),
        lambda cluster: cluster.scale(jobs=1, pool=["a", "b"]),
        lambda cluster: cluster.scale(jobs=1, pool="b"),
    ],
)
def test_adapting_a_list_of_pools_keeps_the_busy_job_that_it_finds(start, before):
    cluster = start(pools={"a": {}, "b": {}})
    before(cluster)
    with Client(cluster) as client:
        naps = client.map(time.sleep, [0.05] * 2000, pure=False)
        wait_until(lambda: any(nap.done() for nap in naps))
        cluster.adapt(pool=["a", "b"], maximum_jobs=1, interval="50ms")
        done = sum(nap.done() for nap in naps)
        wait_until(lambda: sum(nap.done() for nap in naps) > done + 20)
        assert [job.state for job in cluster.jobs] == ["running"]


def test_a_warning_does_not_belong_to_the_notebook_cell_that_made_the_cluster(start, caplog):
    cell, seen = contextvars.ContextVar("cell", default="the latest"), []  # As in ipykernel.

    def note_the_cell(record):
        if record.name == "jobqueue" and record.levelname == "WARNING":
            seen.append(cell.get())
        return True

    caplog.handler.addFilter(note_the_cell)

    def first_cell():
        cell.set("the first")
        return start(job_script_prologue="exit 1", n_workers=1)

    try:
        contextvars.copy_context().run(first_cell)
        assert wait_until(lambda: seen)[0] == "the latest"
    finally:
        caplog.handler.removeFilter(note_the_cell)
