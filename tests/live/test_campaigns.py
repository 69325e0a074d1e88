"""Campaigns that outlast their owner, with nothing set. The stories run side by side."""

import shutil

import pytest
import queues
import side_by_side
from campaigns import (
    LONG,
    cli,
    job_of,
    jobs_named,
    kill_owner,
    noting,
    rows_in_ps,
    until_it_rests,
    until_status,
)
from distributed import Client, fire_and_forget

from jobqueue_core import connect, make_cluster
from jobqueue_core.detached.campaign import journal
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.testing import wait_until

runs = side_by_side.stories_fixture(with_scheduler=True)


def start(scheduler, name, **options):
    options = {"detach": True, "dashboard_address": "127.0.0.1:0", "poll_interval": 2} | options
    return make_cluster(scheduler, name=name, job_name=name, **options)


def publish_sum(cluster, step, count, seconds):
    with cluster, Client(cluster, set_as_default=False) as client:
        cluster.adapt(maximum_jobs=1)
        parts = client.map(step, range(count), seconds=seconds)
        client.publish_dataset(total=client.submit(sum, parts))


def total_and_end(scheduler, cluster):
    with Client(cluster, set_as_default=False) as client:
        total = client.get_dataset("total").result(LONG)
    cluster.shutdown()
    assert jobs_named(scheduler, cluster.name) == []
    assert not ClusterFiles.of(cluster.name).journal.exists()
    return total


def back_after_the_idle_limit(scheduler, folder):
    step, options = noting(folder), {"idle_limit": "12s", "park_directory": folder / "park"}
    publish_sum(start(scheduler, "idle", scheduler_job={}, **options), step, 3, 0)
    status = until_it_rests("idle")
    assert (status["done"], jobs_named(scheduler, "idle")) == (4, [])
    wait_until(lambda: not queues.processes_with(ClusterFiles.of("idle").path))
    (row,) = rows_in_ps("idle")
    assert (row["owner"], row["bytes"] > 0, "idle_limit" in row["reason"]) == (
        "resting",
        True,
        True,
    )
    assert "idle (resting)" in cli("report", "idle")
    assert "Did you mean 'idle'" in cli("report", "idel", code=1)
    assert "its campaign is saved" in cli("logs", "idle")
    with connect("idle") as cluster:
        assert cluster.jobs == []
    cluster = connect("idle")
    assert total_and_end(scheduler, cluster) == 3
    assert (step.runs().total(), list((folder / "park").iterdir())) == (3, [])
    assert cluster.report().pools["scheduler_job"].jobs_started >= 2


def longer_than_its_scheduler_job(scheduler, folder):
    step = noting(folder)
    publish_sum(start(scheduler, "long", scheduler_job={"walltime": "1m"}), step, 70, 1)
    first = job_of("long")
    for monitor in queues.processes_with("monitor", ClusterFiles.of("long").path):
        monitor.kill()  # As when the login node restarts. From here on, nobody looks.
    wait_until(lambda: len(step.runs()) == 70, LONG)
    assert "71 done, 0 running, 0 waiting, 0 failed" in cli("wait", "long")
    assert job_of("long") != first
    until_it_rests("long")  # Or its job could end as we attach.
    assert total_and_end(scheduler, connect("long")) == sum(range(70))
    assert step.runs().total() <= 72


def one_task_is_longer_than_its_scheduler_job(scheduler, folder):
    """The queue allows two minutes. Slurm says so of a job of four, and Grid Engine is silent."""
    step, queue = noting(folder), {"slurm": "short", "sge": "short.q"}[scheduler]
    own = {"walltime": "1m", "queue": queue}
    publish_sum(start(scheduler, "slow", walltime="2m", scheduler_job=own), step, 1, 55)
    assert "2 done, 0 running, 0 waiting, 0 failed" in cli("wait", "slow")
    cli("stop", "slow")
    assert jobs_named(scheduler, "slow") == []


def the_login_node_goes_down(scheduler, folder):
    step = noting(folder)
    gate, journal_path = folder / "open", ClusterFiles.of("crash").journal

    def until_the_gate(number, seconds):
        wait_until(lambda: number < 40 or gate.exists(), LONG)
        return step(number, seconds)

    publish_sum(start(scheduler, "crash"), until_the_gate, 60, 0.2)
    wait_until(lambda: len(journal.read(journal_path).results) > 30, LONG)
    kill_owner("crash")
    gate.touch()
    assert "was killed" in cli("status", "crash")
    assert "jobqueue resume crash" in cli("wait", "crash", code=1)
    cluster = start(scheduler, "crash")
    assert total_and_end(scheduler, cluster) == sum(range(60))
    assert step.runs()[10] == 1


def stopped_after_a_crash(scheduler, folder):
    options = {
        "n_workers": 1,
        "job_script_prologue": "sleep 600",
        "park_directory": folder / "park",
    }
    with (
        start(scheduler, "gone", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.publish_dataset(total=client.submit(abs, -1))
        wait_until(lambda: cluster.jobs, LONG)
    kill_owner("gone")
    cli("stop", "gone")
    wait_until(lambda: not jobs_named(scheduler, "gone"))
    assert (rows_in_ps("gone"), list((folder / "park").iterdir())) == ([], [])


def its_job_is_killed_and_then_cancelled(scheduler, folder):
    step = noting(folder)
    publish_sum(start(scheduler, "twice", scheduler_job={}), step, 80, 0.3)
    first = job_of("twice")
    wait_until(lambda: len(step.runs()) > 10, LONG)
    kill_owner("twice")
    wait_until(lambda: job_of("twice") not in (first, None) and len(step.runs()) > 25, LONG)
    queues.run({"slurm": "scancel ", "sge": "qdel "}[scheduler] + job_of("twice"))
    assert "was cancelled" in until_it_rests("twice")["reason"]
    wait_until(lambda: jobs_named(scheduler, "twice") == [])
    assert total_and_end(scheduler, connect("twice")) == sum(range(80))


def a_replacement_keeps_failing(scheduler, folder):
    job = {"job_script_prologue": f"[ ! -e {folder}/broken ] || {{ echo no licence; exit 7; }}"}
    step = noting(folder)
    publish_sum(start(scheduler, "fails", scheduler_job=job), step, 1, 600)
    (folder / "broken").touch()
    until_status("fails", lambda status: status.get("running") == 1)
    kill_owner("fails")
    between = until_status("fails", lambda status: status["state"] != "running")
    assert (between["running"], between["waiting"], between["jobs"]) == (0, 2, {})
    reason = until_it_rests("fails")["reason"]
    assert ("no further" in reason, "no licence" in reason) == (True, True), reason
    cli("stop", "fails")


def the_budget_is_spent_and_raised(scheduler, folder):
    step = noting(folder)
    with start(scheduler, "poor", max_core_hours=25 / 3600) as cluster:
        cluster.adapt(maximum_jobs=1)
        with Client(cluster, set_as_default=False) as client:
            fire_and_forget(client.map(step, range(30), seconds=1))
            fire_and_forget(client.submit(divmod, 1, 0, priority=1))
            # Without a client, it would rest soon after it has stopped.
            assert "jobqueue budget poor" in cli("wait", "poor", code=1)
            assert "max_core_hours" in rows_in_ps("poor")[0]["reason"]
            assert "poor (stopped)" in cli("report", "poor")
    kill_owner("poor")
    cli("budget", "poor", 1)
    said = cli("wait", "poor", code=1)
    assert "30 done, 0 running, 0 waiting, 1 failed" in said
    assert "ZeroDivisionError" in said
    assert (len(step.runs()), step.runs().total() <= 33) == (30, True)
    status = until_status("poor", lambda status: status["core_hours"] > 30 / 3600)
    assert status["max_core_hours"] == 1
    cli("stop", "poor")


def a_failing_prologue_is_mended_and_the_scratch_purged(scheduler, folder):
    step = noting(folder)
    publish_sum(start(scheduler, "mend", job_script_prologue="exit 3"), step, 3, 0)
    with connect("mend") as cluster, Client(cluster, set_as_default=False):  # Or it would rest.
        until_status("mend", lambda status: status["state"] == "stopped")
        wait_until(lambda: "mend (stopped)" in cli("report", "mend"))
        assert {row["owner"] for row in rows_in_ps("mend")} == {"stopped"}
    start(scheduler, "mend").close()
    cli("wait", "mend")
    kill_owner("mend", with_watchdogs=False)
    shutil.rmtree(ClusterFiles.of("mend").read(Record.STORE)["folder"])
    assert total_and_end(scheduler, connect("mend")) == 3
    assert step.runs().total() == 6


ON_SLURM = [
    back_after_the_idle_limit,
    stopped_after_a_crash,
    its_job_is_killed_and_then_cancelled,
    a_replacement_keeps_failing,
    the_budget_is_spent_and_raised,
    a_failing_prologue_is_mended_and_the_scratch_purged,
]
ON_TWO = [
    longer_than_its_scheduler_job,
    one_task_is_longer_than_its_scheduler_job,
    the_login_node_goes_down,
]


@pytest.mark.parametrize(
    "story",
    [
        *(pytest.param(story, marks=pytest.mark.testbed("slurm")) for story in ON_SLURM),
        *(pytest.param(story, marks=pytest.mark.testbed("slurm", "sge")) for story in ON_TWO),
    ],
    ids=lambda story: story.__name__,
)
@pytest.mark.timeout(900)
def test_story(runs, story):
    runs[story].result()
