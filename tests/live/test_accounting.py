"""The bill against Slurm's own accounting, and the budget under trouble.

It needs the test bed with TESTBED_NODES=4 and TESTBED_ACCOUNTING=1. The stories mostly wait, so
they run side by side.
"""

import functools
import json
import subprocess
import sys
import time

import pytest
import queues
from distributed import Client
from side_by_side import LONG, mounted, stories_fixture

from jobqueue_core import BudgetError, make_cluster
from jobqueue_core.costs import store
from jobqueue_core.testing import wait_until

pytestmark = [pytest.mark.testbed("slurm"), pytest.mark.timeout(900)]

# ctypes.PyDLL keeps the GIL for the whole of a call.
HOLDS_THE_GIL = """
import ctypes, json, time
from distributed import Client
from jobqueue_core import make_cluster
options = {"job_extra_directives": ["--begin=now+5", "--nodelist=node1"], "death_timeout": 10}
with make_cluster("slurm", n_workers=3, **options) as cluster, Client(cluster) as client:
    while len(cluster.jobs) < 3:
        time.sleep(0.1)
    ctypes.PyDLL(None).sleep(100)
    cluster.wait_for_workers(1)
    print(json.dumps([client.submit(abs, -1).result(), len(cluster.jobs)]))
"""


def accounted(name):
    """In core-seconds, once the accounting has the end of every job of this name."""

    def rows():
        lines = queues.run("sacct -X -n -P -o JobName,End,CPUTimeRAW").splitlines()
        return [line.split("|") for line in lines if line.startswith(f"{name}-")]

    wait_until(lambda: rows() and all(end != "Unknown" for _, end, _ in rows()), LONG)
    return sum(int(seconds) for _, _, seconds in rows())


def spend_all(name, core_seconds, directives, before_the_end=lambda: None, jobs=1, **options):
    options |= {"job_extra_directives": directives, "max_core_hours": core_seconds / 3600}
    cluster = make_cluster("slurm", name=name, job_name=name, processes=1, memory="2GiB", **options)
    try:
        cluster.scale(jobs=jobs)
        with Client(cluster, set_as_default=False) as client:
            held = client.submit(bytes, 1000)
            endless = client.submit(lambda _: time.sleep(3600), held)
            before_the_end()
            with pytest.raises(BudgetError):
                endless.result()
    finally:
        cluster.shutdown() if "scheduler_job" in options else cluster.close()
    theirs = accounted(name)
    print(f"{name}: {theirs} of {core_seconds} core-seconds by sacct")
    assert 0.3 * core_seconds < theirs <= core_seconds

    def ours():
        return store.find_report(name).core_hours * 3600

    wait_until(lambda: ours() == pytest.approx(theirs, rel=0.02))
    print(f"{name}: {ours():.1f} by the report")


def plain(folder):
    spend_all("plain", 480, ["--nodelist=node1"], jobs=2, cores=2)


def exclusive(folder):
    spend_all("exclusive", 7200, ["--nodelist=node2", "--exclusive"])


def cores_auto(folder):
    spend_all("auto", 7200, ["--nodelist=node3", "--exclusive"], cores="auto")


def two_nodes(folder):
    spend_all("two", 480, ["--nodelist=node[1,4]"], nodes=2, cores=2)


def a_scheduler_job(folder):
    spend_all("hosted", 1800, ["--nodelist=node1"], cores=2, scheduler_job={"cores": 8})


def a_small_budget_and_a_park_folder_that_hangs(folder):
    with mounted(folder) as (shared, hang):
        spend = functools.partial(spend_all, "hanging", 120, ["--nodelist=node1"], hang)
        spend(park_directory=shared)


def the_gil_is_held_while_the_first_jobs_start(folder):
    done = subprocess.run([sys.executable, "-c", HOLDS_THE_GIL], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answer, jobs = json.loads(done.stdout)
    assert (answer, jobs > 3) == (1, True)


STORIES = [
    plain,
    exclusive,
    cores_auto,
    two_nodes,
    a_scheduler_job,
    a_small_budget_and_a_park_folder_that_hangs,
    the_gil_is_held_while_the_first_jobs_start,
]
runs = stories_fixture()


@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.__name__)
def test_the_bill_is_true_and_the_budget_holds(runs, story):
    runs[story].result()
