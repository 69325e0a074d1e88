"""Which calls detach, and what a detached cluster's other processes are told."""

import os
import sys
import threading
from dataclasses import dataclass

import dask.config
import pytest

from jobqueue_core import ConfigError, JobqueueCluster, hookimpl, make_cluster
from jobqueue_core.batch.configure import configure_scheduler_job
from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.detached import comparison, order
from jobqueue_core.detached.places import options_if_detached
from jobqueue_core.errors import JobqueueError
from jobqueue_core.options.sources import Config


def options(scheduler="slurm", **keywords):
    return UserOptions(scheduler, keywords, Config())


@pytest.mark.parametrize(
    ("configured", "keywords", "detaches"),
    [
        ({}, {}, False),
        ({}, {"detach": "no"}, False),
        ({}, {"scheduler_job": {}}, True),
        ({"slurm": {"detach": True}}, {}, True),
        ({"lsf": {"detach": True}}, {}, False),
        ({"slurm": {"scheduler-job": {"cores": 2}}}, {}, True),
        ({"slurm": {"scheduler-job": {"cores": 2}}}, {"detach": False}, False),
    ],
)
def test_what_detaches(configured, keywords, detaches):
    with dask.config.set(jobqueue=configured):
        assert bool(options_if_detached("slurm", keywords)) is detaches


def test_a_plugin_can_make_detaching_the_default():
    @dataclass
    class Own:
        detach: bool = True

    class Site:
        @hookimpl
        def declare_options(self):
            return Own

    assert options_if_detached("slurm", {"plugins": Site()}).detaches
    assert options_if_detached("slurm", {"detach": False, "plugins": Site()}) is None


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"scheduler_job": {"cores": 2}, "detach": False}, "does not go with detach=False"),
        ({"scheduler_job": True}, "write a mapping"),
        ({"scheduler_job": {"core": 2}}, "Did you mean 'cores'"),
        ({"scheduler_job": {"memory": "lots"}}, r"memory='lots' \(from scheduler_job\)"),
        ({"scheduler_job": {"idle_limit": "1h"}}, "belongs to the whole cluster"),
        ({"scheduler_job": {}, "in_allocation": True}, "cannot be combined"),
        ({"detach": True, "scheduler_cls": threading.Lock()}, "must be picklable"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(keywords, words, state_home):
    with pytest.raises(ConfigError, match=words):
        make_cluster("local", **keywords)
    assert list(state_home.glob("detached/*/log")) == []


def test_the_class_itself_does_not_ignore_detach():
    with pytest.raises(ConfigError, match="Use make_cluster"):
        JobqueueCluster("local", detach=True)


def test_a_scheduler_job_overrides_the_options_and_takes_no_gpus_or_nodes():
    workers = {"cores": 16, "processes": 8, "gpus": 4, "nodes": 2, "account": "a", "walltime": "1h"}
    own = {"cores": 2, "walltime": "2d"}
    job = configure_scheduler_job(options("local", **workers, scheduler_job=own), "0" * 8).job()
    assert (job.cores, job.walltime_clock, job.account) == (2, "48:00:00", "a")
    assert (job.gpus, job.nodes, job.name) == (0, 1, "dask-scheduler")


def test_a_process_without_the_config_files_gets_the_same_options(load_config, monkeypatch):
    load_config(
        "jobqueue:\n  slurm: {account: 0123}\n  big:\n    extends: slurm\n    walltime: 12:00:00\n"
        "    scheduler-job: {walltime: 36:00:00}\n    pools: {a: {walltime: 1:30:00}}\n"
    )
    asked = options("big", cores=2)
    packed, before = order.pack(asked, for_another_host=True), comparison.as_text(asked)
    assert (before["account"], before["walltime"]) == ("'0123'", "12:00:00")
    assert before["scheduler_job"] == "{walltime: 1 day, 12:00:00}"
    monkeypatch.delenv("DASK_CONFIG")
    monkeypatch.setattr(sys, "path", list(sys.path))
    dask.config.config["jobqueue"] = {}
    scheduler, keywords = order.unpack(packed)
    assert comparison.as_text(options(scheduler, **keywords)) == before
    with pytest.raises(JobqueueError, match=r"for version 9\.0\. Install the same version"):
        order.unpack(packed | {"format": order.FORMAT + 1, "version": "9.0"})


def test_a_job_gets_the_callers_environment_beneath_what_its_prologue_set(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": "/pbs/bin:/usr/bin", "A": "caller", "B": "caller"})
    packed = order.pack(options())
    job = {"PATH": "/module/bin:/usr/bin", "B": "prologue", "TMPDIR": "/scratch/this-job"}
    monkeypatch.setattr(os, "environ", job)
    monkeypatch.setattr(sys, "path", list(sys.path))
    order.unpack(packed)
    assert job.items() >= {"A": "caller", "B": "prologue"}.items()
    assert (job["PATH"], job.get("TMPDIR")) == ("/module/bin:/pbs/bin:/usr/bin", None)


def test_options_differ_by_meaning_and_not_by_spelling():
    def text(**keywords):
        return comparison.as_text(options(**keywords))

    assert text(cores="8", walltime="1h", pools={"a": {"memory": "1GiB"}}) == text(
        cores=8, walltime="60m", pools={"a": {"memory": 2**30}}, nanny=True
    )
    with pytest.raises(ConfigError, match="gpus is a100:1, not v100:1"):
        comparison.refuse_differences("x", text(gpus="a100:1"), text(gpus="v100:1"))
    comparison.refuse_differences("x", text(), text() | {"of_a_later_release": "1"})
