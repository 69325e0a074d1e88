"""A Dask that lacks a private name loses one feature."""

import logging
import re
import subprocess
import sys

import distributed.core
from distributed import Client
from private_names import FEATURES

from jobqueue_core.dask_features import Features
from jobqueue_core.testing import wait_until


def test_the_installed_dask_has_every_name_that_we_use(start):
    cluster = start()
    features = Features(print, cluster=cluster, scheduler=cluster.scheduler)
    # The menu's module needs Bokeh.
    needed = FEATURES.keys() - {"JOBS_MENU"}
    assert [name for name in needed if not features.has(FEATURES[name])] == []


def compute_across_a_drain(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(1)
        data = client.scatter("kept")
        cluster.scale(jobs=2)
        cluster.scale_down(cluster.jobs[0].workers)
        wait_until(lambda: cluster.jobs[0].ended_at)
        cluster.adapt(maximum_jobs=1, interval="100ms")
        assert client.submit(str.upper, data).result() == "KEPT"
        assert cluster.dashboard_link.startswith("http")
        assert "Core-hours" in cluster._repr_html_()
    cluster.close()
    assert all(job.ended_at for job in cluster.jobs)


def test_a_name_that_dask_has_dropped_turns_off_one_feature(start, monkeypatch, caplog):
    monkeypatch.setattr(distributed.core, "has_keyword", distributed.core.has_keyword.__wrapped__)
    compute_across_a_drain(start(n_workers=1))
    (warning,) = [r.message for r in caplog.records if r.levelno >= logging.WARNING]
    assert "a closed cluster may stay in memory: it lacks distributed.core.has_keyword" in warning


def test_a_cluster_works_with_every_feature_turned_off(start, monkeypatch, caplog):
    monkeypatch.setattr(Features, "_exists", lambda *_: False)
    compute_across_a_drain(start(n_workers=1, resources={"a": 1}))
    warnings = [r.message for r in caplog.records if r.name == "jobqueue"]
    assert all("it lacks" in warning for warning in warnings)
    assert len(set(warnings)) == len(warnings) > 8


REMOVING = """
import importlib, pkgutil, sys
import distributed
for name in sys.argv[1:]:
    module, _, attribute = name.partition(":")
    delattr(importlib.import_module(module), attribute)
import jobqueue_core
"""


def run_without(names, code):
    done = subprocess.run(
        [sys.executable, "-c", REMOVING + code, *names], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_every_module_can_be_imported_without_the_private_names():
    listed = {name for feature in FEATURES.values() for name in feature.names}
    names = [name for name in listed if re.fullmatch(r"(dask|distributed)\.[\w.]+:\w+", name)]
    names.remove("distributed.dashboard.scheduler:template_variables")  # It needs Bokeh.
    code = """
for module in pkgutil.walk_packages(jobqueue_core.__path__, "jobqueue_core."):
    print(importlib.import_module(module.name).__name__)
"""
    imported = run_without([*names, "distributed.versions:get_versions"], code).stdout
    assert {"jobqueue_core.results.in_workers.records", "jobqueue_core.on_nodes.users_code"} < {
        *imported.split()
    }


def test_a_cluster_computes_and_closes_without_the_names_that_parking_needs():
    code = """
with jobqueue_core.make_cluster("local", n_workers=1, dashboard_address=None) as cluster:
    with distributed.Client(cluster) as client:
        print(client.submit(abs, -1).result())
"""
    names = ["distributed.protocol.core:loads", "distributed.protocol.utils:unpack_frames"]
    done = run_without(names, code)
    assert done.stdout == "1\n"
    assert done.stderr.count("results are lost when no other job can take them: it lacks") == 1
