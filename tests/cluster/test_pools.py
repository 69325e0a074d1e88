"""Several kinds of job in one cluster."""

import os
import time

import pytest
from distributed import Client

from jobqueue_core import ConfigError, make_cluster
from jobqueue_core.testing import wait_until

NEVER_STARTS = {"job_script_prologue": "sleep 600"}


def test_a_pools_options_override_the_clusters_in_yaml_too(start, load_config):
    load_config(
        "jobqueue:\n  slurm:\n    queue: a\n    pools:\n"
        "      cpu:\n      big: {walltime: 12:00:00, queue: b}\n"
    )
    cluster = start("slurm", walltime="1h", account="x")
    assert all(line in cluster.job_script("cpu") for line in ("-p a\n", "-t 01:00:00", "-A x"))
    assert all(line in cluster.job_script("big") for line in ("-p b\n", "-t 12:00:00", "-A x"))
    for pool, words in (
        (None, "cpu, big"),
        ("bgi", "Did you mean 'big'"),
        ("CPU", "no pool 'CPU'.*'cpu'"),
    ):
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


def test_results_move_to_another_pool_before_theirs_goes(start):
    cluster = start(pools={"a": {"n_workers": 1}, "b": {"resources": {"disk": 2}}})
    cluster.adapt(pool="b", interval="100ms")
    with Client(cluster) as client:
        result = client.submit(os.getpid, resources={"disk": 1}, pure=False)
        pid = result.result()
        wait_until(lambda: [job for job in cluster.jobs if job.pool == "b" and job.ended_at])
        assert result.result() == pid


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


def test_lists_of_pools_are_checked_and_the_widget_scales_each_pool(start):
    pytest.importorskip("ipywidgets")
    pools = {"a": {"submit_command": "false"}, "b": {"cores": 2}, "c": {"resources": {"x": 1}}}
    cluster = start(pools=pools, **NEVER_STARTS)
    for names, words in ((["a", "a"], "twice"), ([], "Say which"), (["a", 3], "Say which")):
        with pytest.raises(ConfigError, match=words):
            cluster.scale(1, pool=names)
    with pytest.raises(ConfigError, match="different resources"):
        cluster.adapt(pool=["a", "c"])

    cluster.scale(cores=2, pool=["a", "b"])
    wait_until(lambda: [job.pool for job in cluster.jobs if job.started_at] == ["b"])
    assert "The job was refused" in cluster._repr_html_()

    controls = cluster._widget().children[-1].children[-1]
    _, jobs, scale, *_ = controls.children[1].children
    jobs.value = 0
    scale.click()
    wait_until(lambda: cluster.jobs[0].ended_at)
    assert (cluster.n_workers, len(cluster.jobs)) == (0, 1)
    *_, least, _, adapt = controls.children[2].children
    least.value = 5
    adapt.click()
    assert "above the maximum" in controls.children[-1].value
