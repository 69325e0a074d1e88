"""A cluster under broken plugins, odd calls, other clusters and a Dask that has changed."""

import asyncio
import logging
import sys
import threading

import distributed.core
import pytest
from distributed import Client

from jobqueue_core import Command, ConfigError, PluginError, hookimpl, make_cluster
from jobqueue_core import dask_features as features
from jobqueue_core.batch.sweep import after_owner
from jobqueue_core.host import transport
from jobqueue_core.recovery import orphans
from jobqueue_core.testing import wait_until

NEVER_STARTS = {"job_script_prologue": "sleep 600"}
FEATURES = {n: f for n, f in vars(features).items() if isinstance(f, features.Feature)}


def raising(error):
    raise error


@pytest.mark.parametrize(
    "misdeed",
    [
        lambda: ["scancel", "1"],
        lambda: Command(["scancel"], env={"A": 1}),
        lambda: sys.exit(1),
        lambda: raising(KeyboardInterrupt()),
        lambda: raising(UserWarning("an error, by the user's filter")),
    ],
    ids=["words", "env", "exit", "interrupt", "warning"],
)
@pytest.mark.parametrize("hook", ["cancel", "query_status"])
def test_no_exception_of_a_plugin_ends_polling_and_cancelling(start, hook, misdeed):
    calls = []

    def once():
        calls.append(hook)
        return misdeed() if len(calls) == 1 else None

    site = type("Site", (), {hook: staticmethod(hookimpl(once))})
    cluster = start(plugins=site, n_workers=1, **NEVER_STARTS)
    wait_until(lambda: cluster.jobs and (calls or hook == "cancel"))
    cluster.scale(0)
    wait_until(lambda: cluster.jobs[0].ended_at)
    assert calls


def test_a_malformed_answer_is_raised_where_the_user_waits(start):
    class Site:
        @hookimpl
        def query_status(self):
            yield Command(["true"], env={"A": 1})

    cluster = start(plugins=Site, n_workers=1, **NEVER_STARTS)
    with pytest.raises(PluginError, match=r"Site failed in query_status: .*env\['A'\]"):
        cluster.wait_for_workers(2)


def test_requested_can_be_read_while_jobs_change(start, request):
    class Instant:
        @hookimpl
        def submit_command(self):
            return Command(["echo", "1"])

        @hookimpl
        def cancel(self):
            return Command(["true"])

        @hookimpl
        def omit_hooks(self):
            return ["query_status"]

    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    cluster = start("slurm", plugins=Instant)
    sys.setswitchinterval(1e-5)
    for jobs in (500, 0) * 3:
        cluster.scale(jobs=jobs)
        while (count := len(cluster.requested)) != jobs:
            assert count == 500 - jobs


@pytest.mark.parametrize("needs", ["detection", "submit_host", "inspect_site"])
def test_an_asynchronous_cluster_runs_no_command_on_the_callers_loop(needs, tmp_path, monkeypatch):
    programs = {"sbatch": "echo slurm 22.05", "ssh": "for last; do :; done; exec /bin/sh -s"}
    for name, code in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{code}\n")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    arguments, options = {
        "detection": ([], {}),
        "submit_host": (["slurm"], {"submit_host": "login", "shared_temp_directory": tmp_path}),
        "inspect_site": (["lsf"], {}),
    }[needs]
    threads, popen = [], transport.subprocess.Popen

    def noting_the_thread(argv, **more):
        threads.append(threading.current_thread())
        return popen(argv, **more)

    monkeypatch.setattr(transport.subprocess, "Popen", noting_the_thread)

    async def session():
        here = {"asynchronous": True, "scheduler_host": "127.0.0.1", "name": "mine"}
        cluster = make_cluster(*arguments, **here, **options)
        await cluster.scale(1)
        await cluster.scale(0)
        async with cluster:
            assert (cluster.name, cluster.n_workers) == ("mine", 0)

    asyncio.run(session())
    assert threads
    assert threading.main_thread() not in threads


def test_an_asynchronous_cluster_reports_bad_options_as_soon_as_it_can(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")

    async def session():
        with pytest.raises(ConfigError, match="cores=0"):
            make_cluster("slurm", asynchronous=True, cores=0)
        cluster = make_cluster(asynchronous=True)
        with pytest.raises(ConfigError, match="None was detected"):
            await cluster
        assert (cluster.status.name, "has not started" in repr(cluster)) == ("closed", True)

    asyncio.run(session())


def test_dasks_log_stays_quiet_until_the_last_cluster_closes(start, request):
    def shows(name, level):
        record = logging.LogRecord(name, level, "", 0, "text", (), None)
        return level >= handler.level and bool(handler.filter(record))

    handler, logger = logging.StreamHandler(), logging.getLogger("distributed")
    logger.addHandler(handler)
    request.addfinalizer(lambda: logger.removeHandler(handler))
    first, second = start(), start()
    first.close()
    assert not shows("distributed.core", logging.INFO)
    assert shows("distributed.core", logging.WARNING)
    assert shows("jobqueue.commands", logging.DEBUG)  # The user may have one handler for both.
    second.close()
    assert shows("distributed.core", logging.INFO)
    assert not [*logger.getChild("scheduler").filters, *logger.getChild("comm.tcp").filters]


def test_amounts_and_times_that_cannot_be_are_named(start):
    cluster = start(memory="1GiB")
    for unit in ("n", "jobs", "cores", "memory"):
        with pytest.raises(ConfigError, match=r"1\.00e\+400"):
            cluster.scale(**{unit: 10**400})
    with pytest.raises(ConfigError, match="at most 100000 jobs"):
        cluster.adapt(maximum=10**5000)
    for name, value in [
        ("target_duration", 0),
        ("target_duration", "soon"),
        ("interval", -1),
        ("interval", ""),
        ("wait_count", "3"),
    ]:
        with pytest.raises(ConfigError, match=f"Cannot adapt with {name}={value!r}"):
            cluster.adapt(**{name: value})


def test_a_watchdog_from_before_an_upgrade_finds_its_work():
    assert after_owner is orphans.after_owner


def test_the_installed_dask_has_every_name_that_we_use(start):
    cluster = start()
    # The menu's module needs Bokeh.
    needed = FEATURES.keys() - {"JOBS_MENU"}
    assert [name for name in needed if not cluster._features.has(FEATURES[name])] == []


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
    monkeypatch.setattr(features.Features, "_exists", lambda *_: False)
    compute_across_a_drain(start(n_workers=1, resources={"a": 1}))
    warnings = [r.message for r in caplog.records if r.name == "jobqueue"]
    assert all("it lacks" in warning for warning in warnings)
    assert len(set(warnings)) == len(warnings) > 8
