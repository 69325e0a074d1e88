"""What a live cluster is billed for, and how its budget stops it."""

import os
import re
import subprocess
import sys
import time
import urllib.request

import pytest
from dask.utils import parse_bytes
from distributed import Client, get_worker, wait

from jobqueue_core import BudgetError, ConfigError, make_cluster
from jobqueue_core.batch.configure import configure
from jobqueue_core.costs import store
from jobqueue_core.fleet import Submit
from jobqueue_core.testing import wait_until

MIB = 2**20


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
        wait_until(lambda: (store.folder() / f"{cluster.report().id}.json").exists())
        assert store.find_report("billed").state == "running"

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
        wait_until(lambda: store.find_report("billed").state == "stopped")

        cluster.max_core_hours = 10
        assert last.result() == pid
    cluster.close()
    report = cluster.report()
    assert (store.find_report("billed"), report.state) == (report, "closed")
    pool = report.pools["default"]
    assert (pool.failed_tasks, report.tasks["lambda"].failures) == (0, 0)
    assert pool.repeated_tasks == report.tasks["lambda"].repeats == 1
    ran = sum((job.ended_at - job.started_at).total_seconds() for job in cluster.jobs)
    assert pool.core_hours == pytest.approx(ran / 3600)
    assert (pool.jobs_started, pool.tasks, pool.repeated_tasks) == (2, 24, 1)
    assert 0 < pool.idle_core_hours < pool.core_hours
    assert pool.cpu_hours > 0
    assert pool.suggestions["memory"] in ("768MiB", "1GiB")


@pytest.mark.parametrize("ends", [True, False])
def test_the_peak_includes_a_program_that_a_task_starts_just_before_the_close(start, ends):
    def run_program():
        code = f"held = b'x' * {400 * MIB}; print(flush=True); {ends} or input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        get_worker().program = program = subprocess.Popen([sys.executable, "-c", code], **pipes)
        program.stdout.readline()
        if ends:
            program.wait()

    cluster = start(n_workers=1, memory="8GiB")
    with Client(cluster) as client:
        client.gather(client.map(abs, range(30)))
        client.submit(run_program).result()
    cluster.close()
    pool = cluster.report().pools["default"]
    assert pool.peak_memory > 400 * MIB
    assert parse_bytes(pool.suggestions["memory"]) > pool.peak_memory


def test_the_peak_of_a_task_is_reported_as_soon_as_its_result_is_there(start, monkeypatch):
    monkeypatch.setattr("jobqueue_core.costs.bill._BETWEEN_READINGS", 3600)
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        client.submit(lambda: len(b"x" * (200 * MIB))).result()
        assert cluster.report().peak_memory > 200 * MIB


def test_pages_that_forked_programs_share_count_once(start):
    code = (
        f"import multiprocessing, time; held = b'x' * {200 * MIB}\n"
        "multiprocessing.get_context('fork').Pool(6).map(time.sleep, [1.5] * 6)"
    )
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        client.submit(subprocess.check_call, [sys.executable, "-c", code]).result()
    assert 200 * MIB < cluster.report().peak_memory < 700 * MIB


def test_failed_tasks_are_counted_but_not_those_that_depend_on_them(start):
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        wait([client.submit(abs, client.submit(divmod, n, 0)) for n in range(3)])
    pool = cluster.report().pools["default"]
    assert (pool.tasks, pool.failed_tasks) == (0, 3)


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
