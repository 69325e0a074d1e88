"""The budget, the report and the views, on a live cluster."""

import os
import re
import socket
import time
import urllib.request
import warnings

import pytest
from distributed import Client

import jobqueue_core
from jobqueue_core import BudgetError, ConfigError, make_cluster
from jobqueue_core.batch.configure import configure
from jobqueue_core.costs import store
from jobqueue_core.fleet import Submit
from jobqueue_core.security.peers import is_from_this_user
from jobqueue_core.testing import wait_until

MIB = 2**20
NEVER_STARTS = {"job_script_prologue": "sleep 600"}


def fetch(url):
    with urllib.request.urlopen(url) as answer:
        return answer.read().decode()


def test_a_spent_budget_parks_raises_and_goes_on_and_the_report_tells_of_it(start):
    def spike():
        return len(b"x" * (200 * MIB))

    cluster = start(name="billed", memory="4GiB", max_core_hours=10)
    cluster.adapt(minimum_jobs=1, maximum_jobs=1)
    with Client(cluster) as client:
        held = client.submit(os.getpid)
        pid = held.result()
        client.gather([client.submit(spike), *client.map(abs, range(20))])
        wait_until(lambda: (cluster.report().peak_memory or 0) > 200 * MIB)
        long = client.submit(lambda: os.getpid() == pid and time.sleep(600))
        wait_until(lambda: any(sample.cores_busy for sample in cluster.report().history[-1:]))
        wait_until(lambda: any(ws.executing for ws in cluster.scheduler.workers.values()))
        samples = len(cluster.report().history)
        wait_until(lambda: len(cluster.report().history) > samples)

        cluster.max_core_hours = 0
        last = client.submit(lambda a, b: a, held, long)
        with pytest.raises(BudgetError, match="max_core_hours=0"):
            last.result()
        with pytest.raises(BudgetError):
            cluster.wait_for_workers(1)
        assert held.result() == pid
        dashboard = cluster.dashboard_link.removesuffix("status")
        page = fetch(f"{dashboard}jobs")
        assert all(text in page for text in ("parked on disk: 1,", "max_core_hours=0", "<svg"))
        assert "Start worker at" in fetch(dashboard + re.search(r'href="(jobs/[^"]+)', page)[1])
        wait_until(lambda: (store.folder() / f"{cluster.report().id}.json").exists())
        assert store.find("billed").state == "running"

        cluster.max_core_hours = 10
        assert last.result() == pid
    cluster.close()
    report = cluster.report()
    assert (store.find("billed"), report.state) == (report, "closed")
    pool = report.pools["default"]
    ran = sum((job.ended_at - job.started_at).total_seconds() for job in cluster.jobs)
    assert pool.core_hours == pytest.approx(ran / 3600)
    assert (pool.jobs_started, pool.tasks, pool.repeated_tasks) == (2, 24, 1)
    assert 0 < pool.idle_core_hours < pool.core_hours
    assert pool.cpu_hours > 0
    assert pool.suggestions["memory"] in ("768MiB", "1GiB")


@pytest.mark.parametrize("value", [-1, "lots", float("nan"), True])
def test_a_limit_that_is_no_amount_is_refused(value):
    with pytest.raises(ConfigError, match="max_core_hours"):
        make_cluster("local", max_core_hours=value)


@pytest.mark.parametrize(
    "scheduler", ["slurm", "lsf", "pbs", "torque", "moab", "sge", "oar", "cobalt", "flux"]
)
def test_a_cut_walltime_is_asked_for_as_the_option_would_be(scheduler):
    def request(walltime, order):
        template = configure(scheduler, {"walltime": walltime}, pool_id="0000000a")
        assert template.policy.can_shorten
        job = template.job_for(order)
        return template.header(job), template.first_command(job)

    assert request("2h", Submit("a-1", 1, walltime=600)) == request("10m", Submit("a-1", 1))


@pytest.mark.parametrize(
    ("scheduler", "options", "cores", "can_shorten"),
    [
        ("slurm", {"cores": 4, "job_cpu": 8}, 8, True),
        ("slurm", {"cores": 4, "job_extra_directives": ["--time=600"]}, 4, False),
        *((name, {"cores": 4, "nodes": 3}, 12, True) for name in ("slurm", "lsf", "pbs", "oar")),
    ],
)
def test_a_job_costs_what_its_directives_ask_for(scheduler, options, cores, can_shorten):
    policy = configure(scheduler, options).policy
    assert (policy.cores_per_job, policy.can_shorten) == (cores, can_shorten)


def test_a_forgotten_cluster_is_named_once_with_a_line_that_closes_it(start):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*still holds")
        start(name="empty")
        first = start(name="first", n_workers=1, **NEVER_STARTS)
    wait_until(lambda: first.jobs)
    with pytest.warns(UserWarning, match="still holds") as caught:
        start()
    (message,) = (str(each.message) for each in caught if "still holds" in str(each.message))
    assert f"'first' in this process still holds 1 job ({first.jobs[0].id})" in message
    assert "empty" not in message
    eval(message.rpartition("with: ")[2], {"jobqueue_core": jobqueue_core})
    wait_until(lambda: first.status.name == "closed")
    assert first.jobs[0].ended_at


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


def test_a_log_is_only_for_connections_of_this_account(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()), server.accept()[0] as accepted:
            assert is_from_this_user(accepted)
            monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
            assert not is_from_this_user(accepted)
