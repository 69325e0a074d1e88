"""What a new owner gets from the last one, on `local`."""

import random
from concurrent.futures import ThreadPoolExecutor

import dask.array
import dask.utils
import numpy
import psutil
import pytest
import queues
from campaigns import cli, kill_owner, noting, rest, until_it_rests, until_status
from distributed import Client, Variable, WorkerPlugin, fire_and_forget, get_worker

from jobqueue_core import JobFailedError, JobqueueError, connect, make_cluster
from jobqueue_core.detached import finding
from jobqueue_core.detached.campaign import journal as journal_of
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.testing import wait_until

OPTIONS = {"name": "mine", "detach": True, "dashboard_address": "127.0.0.1:0"}
pytestmark = pytest.mark.usefixtures("stop_campaigns")


def test_everything_carries_over_and_what_cannot_is_named(tmp_path, caplog):
    class Marking(WorkerPlugin):
        def setup(self, worker):
            worker.mark = "marked"

    class Actor:
        pass

    def second_try():
        import uploaded

        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise OSError
        return uploaded.WORD, get_worker().mark, get_worker().state.total_resources["seat"]

    step = noting(tmp_path)
    (tmp_path / "uploaded.py").write_text("WORD = 'uploaded'")
    gate = f"until [ -e {tmp_path}/open ]; do sleep 0.2; done"
    pools = {
        "first": {"n_workers": 1},
        "seated": {"resources": {"seat": 1}, "job_script_prologue": gate},
    }
    with make_cluster("local", pools=pools, **OPTIONS) as cluster, Client(cluster) as client:
        cluster.adapt(pool="seated", maximum_jobs=1)
        client.register_plugin(Marking())
        client.upload_file(str(tmp_path / "uploaded.py"))
        Variable("count").set(1)
        scattered, seat = client.scatter(numpy.arange(4)), {"seat": 1}
        client.publish_dataset(
            failed=(failed := client.submit(divmod, 1, 0)),
            actor=(actor := client.submit(Actor, actor=True)),
            array=dask.array.ones(8, chunks=2).persist(),
            late=client.submit(second_try, resources=seat, retries=1),
            of_scattered=client.submit(numpy.sum, scattered, resources=seat),
        )
        for priority in (1, 3, 2):
            fire_and_forget(client.submit(step, priority, resources=seat, priority=priority))
        assert (failed.exception() is not None, actor.result() is not None) == (True, True)
        wait_until(lambda: "An actor, such as Actor, cannot be saved" in caplog.text)
        assert "A Variable cannot be saved" in caplog.text
    assert "SIGTERM" in rest("mine")["reason"]

    make_cluster("local", **OPTIONS | {"name": "mien"}).shutdown()
    assert "A new cluster 'mien' is started. You also have 'mine'." in caplog.text
    (tmp_path / "open").touch()
    with connect("mine") as cluster, Client(cluster) as client:
        assert "The campaign 'mine' is resumed" in caplog.text
        assert client.get_dataset("late").result() == ("uploaded", "marked", 1)
        assert client.get_dataset("of_scattered").result() == 6
        assert client.get_dataset("array").sum().compute() == 8
        with pytest.raises(ZeroDivisionError):
            client.get_dataset("failed").result()
        with pytest.raises(JobFailedError, match="actor was lost"):
            client.get_dataset("actor").result()
        wait_until(lambda: len(step.runs()) == 3)
        assert list(step.runs()) == [3, 2, 1]
        assert {job.pool for job in cluster.jobs} == set(pools)
    assert "ZeroDivisionError" in cli("status", "mine")


@pytest.mark.parametrize("seed", [1, 2])
def test_killed_at_random_and_resumed_by_two_at_once(tmp_path, state_home, seed):
    rng, step, values = random.Random(seed), noting(tmp_path), numpy.arange(900).reshape(30, 30)

    def read(block):
        return block + 0 * step(block[0, 0], 0.25)

    rows = dask.array.from_array(values, chunks=(1, 30)).map_blocks(read, meta=values[:0, :0])
    columns = rows.rechunk((30, 1), method="p2p", block_size_limit=1)
    cluster = make_cluster("local", n_workers=1, **OPTIONS)
    with Client(cluster) as client:
        fire_and_forget(client.map(step, range(1000, 1020), seconds=0.1))
        client.publish_dataset(columns=columns.persist())  # It returns once all is saved.
    job_ids = set()
    for _ in range(3):
        runs = min(step.runs().total() + rng.randrange(20), 50)
        wait_until(lambda runs=runs: step.runs().total() >= runs)
        job_ids |= {job.id for job in cluster.jobs}
        kill_owner("mine", with_watchdogs=rng.random() < 0.5)
        with ThreadPoolExecutor() as threads:
            same_call = threads.submit(make_cluster, "local", n_workers=1, **OPTIONS)
            cluster = threads.submit(connect, "mine").result()
        assert cluster.scheduler_address == same_call.result().scheduler_address
        # Until its exec, a job that the owner starts has the owner's command line.
        found = queues.processes_with("owner", ClusterFiles.of("mine").path)
        parents = {process.pid: process.info["ppid"] for process in found}
        assert sum(parent not in parents for parent in parents.values()) == 1
    cli("wait", "mine")
    with Client(cluster) as client:
        assert (client.get_dataset("columns").compute() == values).all()
    assert set(step.runs()) >= set(range(1000, 1020))
    job_ids |= {job.id for job in cluster.jobs}
    cluster.shutdown()
    assert (queues.count("local", job_ids), list(state_home.glob("ledger/*"))) == (0, [])


def test_a_shuffle_through_files_goes_on_although_an_input_was_cut_short(tmp_path):
    def reserve_a_file(dask_scheduler):
        for key in dask_scheduler.plugins["jobqueue-shuffles"].files_by_barrier():
            return dask_scheduler.handlers["jobqueue_shuffle_file"](key.rpartition("-")[2], 1)

    step, values = noting(tmp_path), numpy.arange(900).reshape(30, 30)
    rows = dask.array.from_array(values, chunks=(1, 30))
    rows = rows.map_blocks(lambda row: row + 0 * step(row[0, 0], 0.2), meta=values[:0, :0])
    with make_cluster("local", **OPTIONS) as cluster, Client(cluster) as client:
        client.publish_dataset(c=rows.rechunk((30, 1), method="p2p", block_size_limit=1).persist())
    rest("mine")  # From then on, it runs through files.
    with connect("mine") as cluster, Client(cluster) as client:
        cluster.scale(1)
        wait_until(lambda: step.runs().total() > 8)
        assert client.run_on_scheduler(reserve_a_file)
    rest("mine")
    with connect("mine") as cluster, Client(cluster) as client:
        assert (client.get_dataset("c").compute() == values).all()
    assert step.runs().total() <= 33
    assert "starts again" not in ClusterFiles.of("mine").log.read_text()


@pytest.mark.parametrize("large_after", ["2GiB", "400MiB"], ids=["as before", "made small"])
def test_tasks_that_have_moved_stay_in_their_pool_if_it_still_fits(tmp_path, large_after):
    def run(number):
        limit = get_worker().memory_manager.memory_limit
        step(number)
        if limit < 2**30 and not (tmp_path / "fixed").exists():
            raise MemoryError
        return limit

    def start(large):
        gate = f"until [ -e {tmp_path}/open ]; do sleep 0.2; done"
        pools = {
            "small": {"memory": "400MiB", "n_workers": 1},
            "large": {"memory": large, "n_workers": 1, "job_script_prologue": gate},
        }
        return make_cluster("local", pools=pools, **OPTIONS)

    def saved():
        return journal_of.read(ClusterFiles.of("mine").journal)

    step = noting(tmp_path)
    with start("2GiB") as cluster, Client(cluster) as client:
        client.publish_dataset(single=client.submit(run, 100, key="single"))
        wait_until(lambda: any("memory" in needs for needs in saved().needs.values()))
        client.publish_dataset(sweep=client.map(run, range(30), key="sweep"))
        wait_until(lambda: saved().facts["needs"])
    rest("mine")
    before = step.runs()
    assert len(before) < 31  # The others only follow their kind.
    if large_after == "400MiB":
        (tmp_path / "fixed").touch()
    with start(large_after) as cluster, Client(cluster) as client:
        cluster.wait_for_workers(1)
        (tmp_path / "open").touch()
        futures = [client.get_dataset("single"), *client.get_dataset("sweep")]
        assert set(client.gather(futures)) == {dask.utils.parse_bytes(large_after)}
    assert set((step.runs() - before).values()) == {1}


def test_the_work_is_not_done_until_its_results_are_saved(tmp_path):
    class SlowToStore:
        def __reduce__(self):
            wait_until((tmp_path / "open").exists)
            return int, ("42",)

    step = noting(tmp_path)
    with make_cluster("local", n_workers=1, **OPTIONS) as cluster, Client(cluster) as client:
        client.publish_dataset(answer=client.submit(lambda: step(1) and SlowToStore()))
    assert until_status("mine", lambda status: status["done"] == 1)["has_work"]
    (tmp_path / "open").touch()
    cli("wait", "mine")
    kill_owner("mine")
    with connect("mine") as cluster, Client(cluster) as client:
        assert (client.get_dataset("answer").result(), step.runs()) == (42, {1: 1})


def test_an_owner_that_has_been_replaced_ends_and_touches_nothing():
    with make_cluster("local", **OPTIONS) as cluster, Client(cluster) as client:
        client.publish_dataset(answer=42)
    files = ClusterFiles.of("mine")
    owner, saved = files.read(Record.OWNER), files.journal.read_bytes()
    files.write(Record.OWNER, owner | {"host": "login2"})
    wait_until(lambda: queues.count("local", [owner["pid"]]) == 0)
    assert (files.journal.read_bytes(), files.has(Record.ENDING)) == (saved, False)


def test_what_cannot_be_trusted_or_loaded_is_refused_and_kept():
    with make_cluster("local", **OPTIONS) as cluster, Client(cluster) as client:
        client.publish_dataset(answer=client.submit(lambda: 42))
    kill_owner("mine")
    journal = ClusterFiles.of("mine").journal
    journal.chmod(0o660)
    with pytest.raises(JobqueueError, match="another account could have written"):
        connect("mine")
    journal.chmod(0o600)
    sound = journal.read_bytes()
    journal.write_bytes(older := sound.replace(b'"python": "3.', b'"python": "2.', 1))
    with pytest.raises(JobqueueError, match=r"saved with Python 2\.\d+, dask .* this is Python 3"):
        connect("mine")
    assert journal.read_bytes() == older
    journal.write_bytes(sound)
    with connect("mine") as cluster, Client(cluster) as client:
        cluster.scale(1)
        assert client.get_dataset("answer").result() == 42


def test_an_owner_that_is_killed_with_no_campaign_leaves_no_results(state_home):
    with make_cluster("local", n_workers=1, **OPTIONS) as cluster, Client(cluster) as client:
        _held = client.scatter(1)
        wait_until(lambda: list(state_home.glob("parked/*-campaign/*")))
        kill_owner("mine", with_watchdogs=False)
    wait_until(lambda: not list(state_home.glob("parked/*")))


def test_results_that_cannot_be_read_just_now_are_kept(tmp_path, monkeypatch):
    def fail():
        raise JobFailedError("One of our own errors, from a worker")

    (scratch := tmp_path / "user").mkdir()
    monkeypatch.setenv("SCRATCH", str(scratch))
    options = OPTIONS | {"n_workers": 1}
    with make_cluster("local", **options) as cluster, Client(cluster) as client:
        client.publish_dataset(failed=(failed := client.submit(fail)))
        assert failed.exception()
        source = client.scatter(-3)
        first = client.submit(abs, source, key="first")
        client.publish_dataset(kept=client.scatter(5), second=(second := client.submit(str, first)))
        assert second.result() == "3"
        del source, first
    rest("mine")
    scratch.rename(tmp_path / "away")
    with pytest.raises(JobqueueError, match="cannot be read just now"):
        connect("mine")
    (tmp_path / "away").rename(scratch)
    with pytest.raises(JobqueueError, match=r"park_limit=0.*Nothing has been deleted"):
        make_cluster("local", **options, park_limit=0)
    with make_cluster("local", **options | {"n_workers": 2}) as cluster, Client(cluster) as client:
        assert client.gather([client.get_dataset("kept"), client.get_dataset("second")]) == [5, "3"]
        assert "own errors" in str(client.get_dataset("failed").exception())
        assert client.submit(abs, client.scatter(-3), key="first").result() == 3
        client.wait_for_workers(2, timeout=60)


def test_while_it_cannot_be_saved_the_last_save_keeps_its_files(tmp_path, caplog):
    def slow(value):
        wait_until((tmp_path / "open").exists)
        return value + 1

    def once():
        return (tmp_path / "open").stat() and 1

    with make_cluster("local", n_workers=1, **OPTIONS) as cluster, Client(cluster) as client:
        client.publish_dataset(retried=(retried := client.submit(once)))
        until_status("mine", lambda status: status["failed"] == 1)
        client.publish_dataset(result=(result := client.submit(slow, client.scatter(1))))
        files = ClusterFiles.of("mine")
        wait_until(lambda: journal_of.read(files.journal).results)
        owner = psutil.Process(files.read(Record.OWNER)["pid"])
        owner.rlimit(psutil.RLIMIT_FSIZE, (2000, psutil.RLIM_INFINITY))
        (tmp_path / "open").touch()
        retried.retry()
        assert client.gather([result, retried]) == [2, 1]
        wait_until(lambda: "The campaign cannot be saved" in caplog.text)
        until_status("mine", lambda status: status["failed"] == 0)
    kill_owner("mine")
    with connect("mine") as cluster, Client(cluster) as client:
        assert client.get_dataset("result").result() == 2


def test_tasks_that_the_budget_keeps_from_running_are_not_done():
    options = OPTIONS | {"max_core_hours": 1e-6, "idle_limit": "10s"}
    with make_cluster("local", **options) as cluster, Client(cluster) as client:
        total = dask.delayed(sum)([dask.delayed(abs)(number) for number in range(25)])
        client.publish_dataset(total=client.compute(total))
        cluster.adapt(maximum_jobs=1)
        until_status("mine", lambda status: status["is_spent"])
    status = until_it_rests("mine")
    assert (status["done"], status["waiting"], status["failed"]) == (0, 26, 0)
    assert "max_core_hours" in status["reason"]


def test_a_dataset_stays_unpublished_after_a_crash():
    with make_cluster("local", **OPTIONS) as cluster, Client(cluster) as client:
        client.publish_dataset(kept=client.submit(abs, -1), dropped=client.submit(abs, -2))
        client.unpublish_dataset("dropped")
        kill_owner("mine")
    with connect("mine") as cluster, Client(cluster) as client:
        assert client.list_datasets() == ("kept",)


def test_a_call_that_finds_an_owner_as_it_dies_resumes_the_campaign(monkeypatch):
    with make_cluster("local", **OPTIONS) as cluster, Client(cluster) as client:
        client.publish_dataset(kept=client.submit(abs, -1))
    through = finding._through

    def just_too_late(*arguments):
        monkeypatch.setattr(finding, "_through", through)
        kill_owner("mine")
        return through(*arguments)

    monkeypatch.setattr(finding, "_through", just_too_late)
    with make_cluster("local", **OPTIONS) as cluster, Client(cluster) as client:
        assert client.list_datasets() == ("kept",)
