"""Results that wait on disk between jobs, with real workers."""

import asyncio
import errno
import os
import signal
import stat
import time
import urllib.request
from concurrent.futures import CancelledError

import dask.array
import numpy
import pytest
from distributed import Client, Event, wait
from parked import MIB, counting, failing_writes, files_in, give_up_jobs, is_parked

from jobqueue_core import ConfigError, JobFailedError, JobqueueError, make_cluster
from jobqueue_core.results.in_workers.records import Files
from jobqueue_core.testing import wait_until


@pytest.fixture
def counted(tmp_path):
    return counting(tmp_path)


@pytest.mark.parametrize("security", [None, False])
def test_results_survive_a_gap_and_their_files_go_with_them(
    start, tmp_path, counted, caplog, security
):
    park = tmp_path / "park"
    cluster = start(cores=2, n_workers=2, park_directory=park, security=security)
    with Client(cluster) as client:
        small = client.map(counted, range(20))
        large = client.submit(counted, 20, 9 * MIB)
        scattered = client.scatter({"scattered": numpy.arange(5)})["scattered"]
        wait([*small, large])
        for _ in range(2):
            give_up_jobs(cluster)
            assert (client.scheduler_info()["workers"], client.run(os.getpid)) == ({}, {})
            assert "workers=0" in repr(cluster)
            assert (small[3].result()[0], large.result().sum()) == (3, 20 * 9 * MIB)
            assert client.gather(scattered, direct=True).sum() == 10
            cluster.scale(2)
            total = client.submit(lambda *a: sum(int(x[-1]) for x in a), *small, large, scattered)
            assert total.result() == sum(range(21)) + 4
            del total
        assert counted.runs() == list(range(21))
        assert {stat.S_IMODE(path.stat().st_mode) for path in files_in(park)} == {0o600}
        del small, large
        wait_until(lambda: len(files_in(park)) <= 1)
        cluster.close()
        assert not list(park.iterdir())
    assert not [record for record in caplog.records if record.name == "jobqueue"]


def test_a_damaged_file_is_a_warning_and_a_recomputation(start, tmp_path, counted, caplog):
    sizes = [100, 9 * MIB, 10 * MIB, 11 * MIB, 12 * MIB]
    cluster = start(n_workers=1, park_directory=tmp_path / "park")
    with Client(cluster) as client:
        wait(futures := client.map(counted, range(5), sizes))
        give_up_jobs(cluster)
        by_size = sorted(files_in(tmp_path / "park"), key=os.path.getsize)
        small, changed, cut, removed, _ = by_size
        for file in (small, changed):
            file.write_bytes(file.read_bytes()[:-20] + b"\xff" * 20)
        os.truncate(cut, 5 * MIB)
        removed.unlink()
        cluster.scale(1)
        sums = client.gather(client.map(numpy.sum, futures))
        assert sums == [number * size for number, size in enumerate(sizes)]
        assert counted.runs() == [0, 0, 1, 1, 2, 2, 3, 3, 4]
        wait_until(lambda: "cannot be read" in caplog.text)


def test_a_file_that_cannot_be_read_just_now_is_asked_for_again(start, counted, monkeypatch):
    failures = []

    def failing(method):
        def read(*args):
            if failures:
                raise OSError(failures.pop(), "not now")
            return method(*args)

        return read

    cluster = start(n_workers=1)
    with Client(cluster) as client:
        wait(future := client.submit(counted, 7))
        give_up_jobs(cluster)
        monkeypatch.setattr(Files, "read", failing(Files.read))
        failures += [errno.EMFILE, errno.ESTALE]
        assert (future.result()[0], failures, counted.runs()) == (7, [], [7])


def test_a_full_disk_is_a_warning_and_a_recomputation(start, counted, caplog):
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        wait(future := client.submit(counted, 7))
        client.run(failing_writes(errno.ENOSPC))
        give_up_jobs(cluster)
        wait_until(lambda: "No space left on device" in caplog.text)
        cluster.scale(1)
        assert (future.result()[0], counted.runs()) == (7, [7, 7])


def test_scattered_data_goes_first_and_the_rest_is_reported_once(start, tmp_path, counted, caplog):
    cluster = start(n_workers=1, park_limit="5MiB", park_directory=tmp_path / "park")
    with Client(cluster) as client:
        wait(futures := [client.submit(counted, n, 2 * MIB) for n in range(3)])
        unpicklable = client.submit(lambda: (n for n in range(3)))
        scattered = client.scatter(numpy.ones(2 * MIB + 1, dtype="uint8"))
        wait(unpicklable)
        give_up_jobs(cluster)
        wait_until(lambda: "of results (" in caplog.text)
        assert sum(path.stat().st_size for path in files_in(tmp_path / "park")) <= 5 * MIB
        assert scattered.result().sum() == 2 * MIB + 1
        cluster.scale(1)
        assert [each[0] for each in client.gather(futures)] == [0, 1, 2]
        assert client.submit(sum, unpicklable).result() == 3
    (warning,) = [record.message for record in caplog.records if record.name == "jobqueue"]
    assert "4.00 MiB of results (3 that must be computed again)" in warning
    assert "park_limit" in warning


def test_a_name_that_is_scattered_again_does_not_get_its_old_value_back(start):
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        kept = []
        for value in (1, 2):
            cluster.scale(1)
            kept.append(client.scatter({"x": value})["x"])
            give_up_jobs(cluster)
            assert kept[-1].result() == value


@pytest.mark.parametrize("resources", [None, {"GPU": 1}])
def test_scatter_calls_for_a_job_and_outwaits_the_queue(start, resources):
    cluster = start(job_script_prologue="sleep 4", resources=resources)
    cluster.adapt(maximum_jobs=1)
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}), Client(cluster) as client:
        assert client.scatter(5).result() == 5


def test_an_idle_cluster_parks_its_array_and_is_not_renewed(start):
    cluster = start(walltime="15s", drain_margin="4s")
    cluster.adapt(maximum_jobs=1)
    with Client(cluster) as client:
        wait(array := dask.array.random.random(1000, chunks=100).persist())
        before = array.compute()
        wait_until(lambda: cluster.jobs[-1].ended_at and not cluster.n_workers)
        jobs = len(cluster.jobs)
        assert client.gather(client.futures_of(array))[0].size == 100
        assert len(cluster.jobs) == jobs
        assert array.sum().compute() == pytest.approx(before.sum())


def test_at_the_idle_limit_what_cannot_be_parked_fails_and_is_not_paid_for_again(start, caplog):
    cluster = start(n_workers=1, park_limit=0, idle_limit="3s")
    with Client(cluster) as client:
        wait(future := client.submit(abs, -1))
        wait_until(lambda: future.status == "error")
        with pytest.raises(JobFailedError, match="idle_limit"):
            future.result()
        wait_until(lambda: "of results (" in caplog.text)
        wait_until(lambda: cluster.jobs[0].ended_at)
        assert len(cluster.jobs) == 1
        assert client.submit(abs, -2).result() == 2


def test_a_warning_signal_saves_results_while_a_task_still_runs(start, counted):
    def block():
        Event("began").set()
        Event("go").wait()

    cluster = start(n_workers=1, replace=False)
    with Client(cluster) as client:
        wait(future := client.submit(counted, 1))
        blocked = client.submit(block)
        assert Event("began").wait(60)
        os.killpg(int(cluster.jobs[0].id), signal.SIGUSR2)
        wait_until(lambda: is_parked(cluster, future))
        assert not blocked.done()
        os.killpg(int(cluster.jobs[0].id), signal.SIGKILL)
        wait_until(lambda: not cluster.scheduler_info["workers"])
        assert (future.result(10)[0], counted.runs()) == (1, [1])


def test_bad_settings_are_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(JobqueueError, match="Cannot use park_directory"):
        make_cluster("local", park_directory=tmp_path / "file")
    with pytest.raises(ConfigError, match="park_limit"):
        make_cluster("local", park_limit=-1)
    with pytest.raises(ConfigError, match="idle_limit"):
        make_cluster("local", idle_limit=0)


def test_nodes_that_do_not_see_the_folder_go_through_the_owner(start, counted):
    def hide_folder(dask_worker):
        dask_worker.plugins["jobqueue-store"]._files.folder = "/not/mounted"

    cluster = start(n_workers=1)
    with Client(cluster) as client:
        wait(futures := client.map(counted, [1, 2], [100, 9 * MIB]))
        client.run(hide_folder)
        give_up_jobs(cluster)
        cluster.scale(1)
        client.wait_for_workers(1)
        client.run(hide_folder)
        assert client.gather(client.map(numpy.sum, futures)) == [100, 18 * MIB]
    assert counted.runs() == [1, 2]


def test_lost_scattered_data_fails_only_itself_and_its_dependents(start, tmp_path):
    cluster = start(n_workers=1, park_directory=tmp_path / "park")
    with Client(cluster) as client:
        scattered = client.scatter(numpy.ones(5))
        give_up_jobs(cluster)
        (file,) = files_in(tmp_path / "park")
        file.unlink()
        dependent = client.submit(numpy.sum, scattered)
        cluster.scale(1)
        with pytest.raises(CancelledError):
            dependent.result()
        assert client.gather(client.map(abs, [-1, -2])) == [1, 2]
    assert len(cluster.jobs) == 2


def test_objects_that_dask_takes_for_small_are_read_one_by_one(start, tmp_path):
    class Plain:
        def __init__(self, number):
            self.data = bytes([number]) * 2_000_000

    cluster = start(n_workers=1, park_directory=tmp_path / "park")
    with Client(cluster) as client:
        wait(futures := client.map(Plain, range(12)))
        give_up_jobs(cluster)
        assert [round(file.stat().st_size / 1e6) for file in files_in(tmp_path / "park")] == [
            2
        ] * 12
        assert futures[7].result().data[-1] == 7


def test_the_dashboard_shows_a_parked_task(start):
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        wait(future := client.submit(abs, -1, key="mine"))
        give_up_jobs(cluster)
        page = cluster.dashboard_link.replace("/status", f"/info/task/{future.key}.html")
        with urllib.request.urlopen(page) as answer:
            assert "parked on disk" in answer.read().decode()


@pytest.mark.parametrize("dasks_own", ["30s", "6s"])
def test_scatter_waits_for_its_timeout_only_once(start, dasks_own):
    cluster = start(job_script_prologue="sleep 600", n_workers=1)
    with (
        dask.config.set({"distributed.comm.timeouts.connect": dasks_own}),
        Client(cluster) as client,
    ):
        began = time.monotonic()
        with pytest.raises(asyncio.TimeoutError):
            client.scatter(5, timeout=6)
        assert 6 <= time.monotonic() - began < 12


def test_an_actor_that_is_called_keeps_its_job(start):
    class Counter:
        def add(self):
            return 1

    cluster = start(n_workers=1, idle_limit="3s")
    with Client(cluster) as client:
        actor, end = client.submit(Counter, actor=True).result(), time.monotonic() + 7
        wait_until(lambda: actor.add().result() and time.monotonic() > end)
        assert [job.ended_at for job in cluster.jobs] == [None]


def test_the_default_folder_is_on_scratch_and_a_purge_of_it_is_survived(
    start, tmp_path, monkeypatch
):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        (folder,) = tmp_path.glob("*-parked")
        folder.rmdir()
        scattered = client.scatter(5)
        give_up_jobs(cluster)
        assert (scattered.result(), stat.S_IMODE(folder.stat().st_mode)) == (5, 0o700)
    cluster.close()
    assert not folder.exists()


def test_a_folder_that_cannot_be_removed_is_named_and_removed_later(
    start, tmp_path, monkeypatch, caplog, state_home
):
    cluster = start(park_directory=tmp_path / "park")
    monkeypatch.setattr("shutil.rmtree", lambda *_, **__: None)  # But not in the watchdog.
    cluster.close()
    assert f"Cannot remove {tmp_path}/park/" in caplog.text
    wait_until(lambda: not [*tmp_path.glob("park/*"), *state_home.glob("ledger/*")])


def test_a_value_that_cannot_be_loaded_costs_only_itself(
    start, counted, caplog, tmp_path, monkeypatch
):
    # Insurance that is under way as the job leaves would make a second file.
    monkeypatch.setattr("jobqueue_core.results.insurance._LEAST_TO_WRITE", float("inf"))

    class Odd(Exception):  # noqa: N818
        def __init__(self, one, other):
            super().__init__(one)

    def spill(dask_worker, key):
        dask_worker.data.fast.evict(key)

    cluster = start(n_workers=1, park_directory=tmp_path / "park")
    with Client(cluster) as client:
        odd, spilled = client.submit(Odd, 1, 2), client.submit(Odd, 3, 4)
        wait([odd, spilled, *(sound := client.map(counted, range(200), size=10_000))])
        client.run(spill, key=spilled.key)
        give_up_jobs(cluster)
        assert len(files_in(tmp_path / "park")) == 1
        cluster.scale(1)
        assert client.submit(lambda *values: len(values), odd, spilled, *sound).result() == 202
        wait_until(lambda: "cannot be unpickled" in caplog.text)
    assert counted.runs() == list(range(200))


def test_three_gibibytes_are_kept_across_a_gap(start, counted):
    cluster = start(n_workers=1, memory="12GiB")
    with Client(cluster) as client:
        wait(futures := client.map(counted, range(12), size=256 * MIB))
        give_up_jobs(cluster)
        assert all(future.status == "finished" for future in futures)
        assert (futures[11].result()[-1], counted.runs()) == (11, list(range(12)))


def test_a_worker_that_retires_by_its_own_lifetime_keeps_its_results(start, counted):
    cluster = start(n_workers=1, worker_extra_args="--lifetime 4s --lifetime-restart")
    with Client(cluster) as client:
        wait(cheap := client.submit(counted, 1))
        first = client.run(os.getpid)
        wait_until(lambda: cluster.scheduler.workers.keys() - first.keys())
        assert (client.submit(numpy.sum, cheap).result(), counted.runs()) == (1, [1])
