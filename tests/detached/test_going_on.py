"""A campaign that has stopped or failed, and what is still there when the user has it go on."""

import importlib
import os

import dask
import dask.array
import numpy
import pytest
from campaigns import cli, kill_owner, noting, rest, until_status
from distributed import Client, Event, fire_and_forget, wait, worker_client

from jobqueue_core import BudgetError, JobFailedError, connect, make_cluster
from jobqueue_core.detached import status_of
from jobqueue_core.detached.campaign import journal
from jobqueue_core.detached.files import ClusterFiles
from jobqueue_core.testing import wait_until

OPTIONS = {"name": "mine", "detach": True, "dashboard_address": "127.0.0.1:0"}
pytestmark = pytest.mark.usefixtures("stop_campaigns")


def stored():
    return len(journal.read(ClusterFiles.of("mine").journal).results)


def test_a_spent_budget_loses_no_result_no_scattered_value_and_no_piece_of_a_shuffle(tmp_path):
    def read(row, offset):
        if (number := step(row[0, 0])) == 40 and not (tmp_path / "open").exists():
            (tmp_path / "waits").touch()
            wait_until((tmp_path / "open").exists, 250)
        return row + offset + 0 * number

    step, values = noting(tmp_path), numpy.arange(100).reshape(10, 10)
    with make_cluster("local", n_workers=1, **OPTIONS) as cluster, Client(cluster) as client:
        offset = client.scatter(numpy.array(7))
        cluster.scale(0)
        wait_until(lambda: cluster.jobs[0].ended_at)
        rows = dask.array.from_array(values, (1, 10)).map_blocks(read, offset, meta=values[:0, :0])
        client.publish_dataset(c=rows.rechunk((10, 1), method="p2p", block_size_limit=1).persist())
    rest("mine")  # From then on, it runs through files.
    connect("mine").scale(1)
    wait_until((tmp_path / "waits").exists)
    cli("budget", "mine", 1e-6)
    until_status("mine", lambda status: status["state"] != "running" and not status["running"])
    cli("wait", "mine", code=1)
    (tmp_path / "open").touch()
    cli("budget", "mine", 100)
    with connect("mine") as cluster, Client(cluster) as client:
        until_status("mine", lambda status: not status["has_work"])
        assert (client.get_dataset("c").compute() == values + 7).all()
    assert step.runs().total() <= 12


def test_detached_tasks_run_if_the_budget_is_raised_at_once(tmp_path):
    step = noting(tmp_path)
    with (
        make_cluster("local", max_core_hours=1e-6, **OPTIONS) as cluster,
        Client(cluster) as client,
    ):
        fire_and_forget(client.map(step, range(10)))
        last = client.submit(step, 10)
        cluster.adapt(maximum_jobs=1)
        with pytest.raises(BudgetError):
            last.result()
        cluster.max_core_hours = 10
        assert last.result() == 10
    cli("wait", "mine")
    assert sorted(step.runs()) == list(range(11))


def test_a_failed_dataset_is_retried_from_what_was_finished_and_scattered(tmp_path):
    def last(value):
        wait_until((tmp_path / "may-fail").exists, 250)
        return value + int((tmp_path / "fixed").read_text())

    step = noting(tmp_path)
    with (
        make_cluster("local", cores=2, n_workers=2, **OPTIONS) as cluster,
        Client(cluster) as client,
    ):
        parts = [dask.delayed(step)(number, 0.5) for number in range(3)]
        failing = dask.delayed(last)(client.scatter(100))
        client.publish_dataset(total=client.compute(dask.delayed(sum)([*parts, failing])))
        del failing
    wait_until(lambda: stored() == 4)
    (tmp_path / "may-fail").touch()
    cli("wait", "mine", code=1)
    before = rest("mine")
    (tmp_path / "fixed").write_text("1000")
    with connect("mine") as cluster, Client(cluster) as client:
        assert status_of("mine")["done"] <= before["done"]
        client.retry(total := client.get_dataset("total"))
        assert (total.result(), step.runs().total()) == (1103, 3)


def test_a_detached_graph_that_failed_still_counts_after_a_rest():
    with make_cluster("local", n_workers=1, **OPTIONS) as cluster, Client(cluster) as client:
        fire_and_forget(client.compute(dask.delayed(print)(dask.delayed(divmod)(1, 0))))
        fire_and_forget(held := client.submit(print, client.submit(int, "x")))
        wait(held)
        cli("wait", "mine", code=1)
        rest("mine")
    cli("resume", "mine")
    said = cli("wait", "mine", code=1)
    assert ("ZeroDivisionError" in said, "ValueError" in said, "2 failed" in said) == (True,) * 3


def test_a_purged_value_can_be_scattered_again(state_home):
    with make_cluster("local", n_workers=1, **OPTIONS) as cluster, Client(cluster) as client:
        data = client.scatter(numpy.arange(10))
        client.publish_dataset(data=data, largest=client.submit(numpy.max, data))
    cli("wait", "mine")
    rest("mine")
    for path in state_home.glob("parked/*/*"):
        path.unlink()
    with connect("mine") as cluster, Client(cluster) as client:
        with pytest.raises(JobFailedError, match="Scatter it again"):
            client.get_dataset("data").result()
        assert client.submit(numpy.sum, client.scatter(numpy.arange(10))).result() == 45
        assert client.get_dataset("largest").result() == 9
    cli("wait", "mine")


def test_a_resume_needs_the_uploaded_modules_and_none_of_a_replaced_dataset(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "first_try.py").write_text("def run(): raise ValueError")
    (uploaded := tmp_path / "elsewhere" / "jobqueue_helpers.py").parent.mkdir()
    uploaded.write_text("WORD = 'uploaded'")
    with make_cluster("local", n_workers=1, **OPTIONS) as cluster, Client(cluster) as client:
        client.upload_file(str(uploaded))
        client.publish_dataset(result=client.submit(importlib.import_module("first_try").run))
        client.unpublish_dataset("result")
        client.publish_dataset(result=client.submit(abs, -1))
    (tmp_path / "first_try.py").unlink()
    rest("mine")
    with connect("mine") as cluster, Client(cluster) as client:
        word = client.submit(lambda: importlib.import_module("jobqueue_helpers").WORD)
        assert (client.get_dataset("result").result(), word.result()) == (1, "uploaded")


@pytest.mark.parametrize("how", ["retry", "override"])
def test_no_input_runs_again_although_the_last_step_failed_at_once(tmp_path, how):
    def save(parts, folder):
        (folder / "total").write_text(str(sum(parts)))
        return sum(parts)

    step = noting(tmp_path)
    with make_cluster("local", n_workers=1, **OPTIONS) as cluster, Client(cluster) as client:
        parts = [dask.delayed(step, pure=True)(number, 0.5) for number in range(3)]
        client.publish_dataset(total=client.compute(dask.delayed(save)(parts, tmp_path / "new")))
        cli("wait", "mine", code=1)
        (tmp_path / "new").mkdir()
        if how == "retry":
            client.retry(client.get_dataset("total"))
        else:
            fixed = client.compute(dask.delayed(save)(parts, tmp_path))
            client.publish_dataset(total=fixed, override=True)
        assert (client.get_dataset("total").result(), step.runs().total()) == (3, 3)


def test_a_restart_brings_an_edited_module_and_keeps_the_campaign(tmp_path, monkeypatch, caplog):
    monkeypatch.syspath_prepend(tmp_path)
    step, gate = noting(tmp_path), tmp_path / "open"
    (source := tmp_path / "edited_model.py").write_text("def simulate(n, *_): return n\n")
    model = importlib.import_module("edited_model")
    with make_cluster("local", n_workers=1, **OPTIONS) as cluster, Client(cluster) as client:
        done = client.submit(model.simulate, client.submit(step, 1))
        wait(own := client.submit(abs, done))
        late = client.submit(model.simulate, 2, client.submit(wait_until, gate.exists, 250))
        client.publish_dataset(done=done, late=late)
        source.write_text(source.read_text() + "def analyse(*runs): return sum(runs)\n")
        importlib.reload(model)
        client.restart()
        gate.touch()
        assert own.cancelled()
        runs = map(client.get_dataset, ["done", "late"])
        assert (client.submit(model.analyse, *runs).result(), step.runs().total()) == (3, 1)
    assert "has changed" not in caplog.text
    source.write_text("def plot(): return 'plotted'\n" + source.read_text().replace("sum", "max"))
    importlib.reload(model)
    with connect("mine") as cluster, Client(cluster) as client:
        cluster.scale(2)
        client.wait_for_workers(2)
        newest = max(client.scheduler_info()["workers"].values(), key=lambda each: each["name"])
        assert client.submit(model.plot, workers=newest["name"]).result() == "plotted"
        wait_until(lambda: "edited_model.analyse has changed" in caplog.text)


def test_restarts_fail_neither_a_long_task_nor_one_that_waits_for_others(tmp_path):
    def child():
        step(0)
        return wait_until((tmp_path / "open").exists, 250)

    def parent():
        with worker_client() as own:
            return own.submit(child).result()

    step = noting(tmp_path)
    with make_cluster("local", n_workers=1, **OPTIONS) as cluster, Client(cluster) as client:
        client.publish_dataset(parent=client.submit(parent))
        for restarts in range(5):
            wait_until(lambda done=restarts: step.runs()[0] > done)
            client.restart()
        (tmp_path / "open").touch()
        assert client.get_dataset("parent").result()


def test_a_resume_from_another_shell_brings_only_its_credentials(monkeypatch):
    names = "SCENARIO", "ONLY_LATER", "KRB5CCNAME", "MY_API_TOKEN", "MAX_TOKENS"
    for name in names:
        monkeypatch.setenv(name, "first")
    monkeypatch.delenv("ONLY_LATER")
    with make_cluster("local", n_workers=1, **OPTIONS) as cluster, Client(cluster) as client:
        client.publish_dataset(one=client.submit(abs, -1))
    rest("mine")
    for name in names:
        monkeypatch.setenv(name, "later")
    with connect("mine") as cluster, Client(cluster) as client:
        assert client.gather(client.map(os.getenv, names)) == [
            "first",
            None,
            "later",
            "later",
            "first",
        ]


def test_a_budget_stays_if_the_call_that_resumes_leaves_it_out():
    with make_cluster("local", max_core_hours=3, **OPTIONS) as cluster, Client(cluster) as client:
        client.publish_dataset(one=client.submit(abs, -1))
    rest("mine")
    with make_cluster("local", **OPTIONS) as cluster:
        assert cluster.max_core_hours == 3
        cluster.max_core_hours = 2
    rest("mine")
    with make_cluster("local", max_core_hours=3, **OPTIONS) as cluster:
        assert cluster.max_core_hours == 2
        cluster.max_core_hours = None
    rest("mine")
    with make_cluster("local", **OPTIONS) as cluster:
        assert cluster.max_core_hours is None


def test_events_and_metadata_outlast_a_crash():
    with make_cluster("local", **OPTIONS) as cluster, Client(cluster) as client:
        for name in "ready", ("part", 1), "cleared":
            Event(name).set()
        client.set_metadata(["scale", "x"], 1)
        client.publish_dataset(one=1)
        Event("cleared").clear()
        client.set_metadata(["scale", "y"], 2)
        client.publish_dataset(two=2)  # It answers once all is saved.
    for _ in range(2):
        kill_owner("mine")
        with connect("mine") as cluster, Client(cluster) as client:
            assert [Event(name).is_set() for name in ("ready", ("part", 1), "cleared")] == [1, 1, 0]
            assert client.get_metadata("scale") == {"x": 1, "y": 2}


def test_a_detached_task_that_has_ended_runs_again_when_it_is_submitted_again(tmp_path):
    def is_wanted_by_a_user(dask_scheduler):
        clients = dask_scheduler.clients
        return any(clients[name].wants_what for name in clients if name.startswith("Client-"))

    step = noting(tmp_path)
    with make_cluster("local", n_workers=1, **OPTIONS) as cluster, Client(cluster) as client:
        for _ in range(10):
            fire_and_forget(future := client.submit(step, 1, key="step"))
            future.result()
            del future
            wait_until(lambda: not client.run_on_scheduler(is_wanted_by_a_user))
    assert step.runs() == {1: 10}
