"""Results that wait on disk between jobs, with real workers."""

import errno
import os
import signal
import stat

import dask.array
import numpy
import pytest
from distributed import Client, Event, wait

from jobqueue_core import ConfigError, JobFailedError, JobqueueError, make_cluster
from jobqueue_core.results.parked_file import ParkedFile
from jobqueue_core.testing import wait_until

MIB = 2**20


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def give_up_jobs(cluster):
    cluster.scale(0)
    wait_until(lambda: all(job.ended_at for job in cluster.jobs))


@pytest.fixture
def counted(tmp_path):
    def counted(number, size=1):
        with (tmp_path / "runs").open("a") as runs:
            runs.write(f"{number}\n")
        return numpy.full(size, number, dtype="uint8")

    counted.runs = lambda: sorted(map(int, (tmp_path / "runs").read_text().split()))
    return counted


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
        small, changed, cut, removed, _ = files_in(tmp_path / "park")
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
        monkeypatch.setattr(ParkedFile, "read", failing(ParkedFile.read))
        failures += [errno.EMFILE, errno.ESTALE]
        assert (future.result()[0], failures, counted.runs()) == (7, [], [7])


def test_a_full_disk_is_a_warning_and_a_recomputation(
    start, tmp_path, counted, caplog, monkeypatch
):
    def no_space(file, piece):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(ParkedFile, "append", no_space)
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        wait(future := client.submit(counted, 7))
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
        plugins, result = cluster.scheduler.plugins, cluster.scheduler.tasks[future.key]
        wait_until(
            lambda: "jobqueue-parking" in plugins and plugins["jobqueue-parking"].has(result)
        )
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
