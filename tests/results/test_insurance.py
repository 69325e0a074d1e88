"""Results that outlive a job which is killed without notice."""

import errno
import math
import operator
import threading
import time

import dask
import numpy
import pytest
from distributed import Client, wait
from parked import MIB, counting, failing_writes, files_in, is_on_a_worker, is_parked, kill_jobs

from jobqueue_core.testing import wait_until


def test_what_is_costly_or_cannot_be_made_again_survives_and_the_cheap_is_not_written(
    start, tmp_path, caplog
):
    counted = counting(tmp_path)
    cluster = start(n_workers=1, park_directory=tmp_path / "park")
    with Client(cluster) as client:
        wait(cheap := client.submit(counted, 1, 200 * MIB))
        costly = client.submit(counted, 2, 1000, 0.3)
        from_costly = client.submit(numpy.sum, client.submit(counted, 3, 1000, 0.3))
        from_released = client.submit(abs, client.scatter(-4))
        scattered = client.scatter(numpy.arange(5))
        client.publish_dataset(mine=(published := client.submit(counted, 5)))
        kept = [costly, from_costly, from_released, scattered, published]
        wait_until(lambda: all(is_parked(cluster, each) for each in kept))
        assert not is_parked(cluster, cheap)
        kill_jobs(cluster)
        sums = client.gather(client.map(numpy.sum, [*kept, cheap]))
        assert (sums, counted.runs()) == ([2000, 3000, 4, 10, 5, 200 * MIB], [1, 1, 2, 3, 5])
        wait_until(lambda: "(1 that must be computed again)" in caplog.text)
        client.unpublish_dataset("mine")
        client.cancel(kept)
        wait_until(lambda: not files_in(tmp_path / "park"))


def test_a_steady_stream_of_results_is_written_in_few_calls_and_oldest_first(start, tmp_path):
    def note_calls(dask_worker):
        park, dask_worker.calls = dask_worker.handlers["jobqueue_park"], []

        def noting(wanted, **terms):
            dask_worker.calls.append([key for key, _ in wanted])
            return park(wanted, **terms)

        dask_worker.handlers["jobqueue_park"] = noting

    counted, cluster, results = counting(tmp_path), start(n_workers=1), []
    with Client(cluster) as client:
        first = client.scatter(1)
        wait_until(lambda: is_parked(cluster, first))
        client.run(note_calls)
        began = time.monotonic()
        for number in range(60):
            results.append(client.submit(counted, number, 10, 0.1))
            wait(results[-1])
        wait_until(lambda: all(is_parked(cluster, each) for each in results))
        (calls,) = client.run(lambda dask_worker: dask_worker.calls).values()
        assert len(calls) <= 1 + time.monotonic() - began
        assert [key for call in calls for key in call] == [each.key for each in results]


def test_after_a_loss_results_are_no_longer_gathered(start, tmp_path, monkeypatch):
    monkeypatch.setattr("jobqueue_core.results.insurance._BETWEEN_WRITES", math.inf)
    monkeypatch.setattr("jobqueue_core.results.insurance._AGE", 0)
    counted, cluster = counting(tmp_path), start(n_workers=1)
    with Client(cluster) as client:
        results = [client.submit(counted, 0, 1, 0.1)]
        wait_until(lambda: is_parked(cluster, results[0]))
        wait(lost := client.submit(counted, 1, 1, 0.1))
        wait_until(lambda: lost.key in cluster.scheduler.plugins["jobqueue-insurance"]._urgent)
        kill_jobs(cluster)
        wait_until(lambda: is_parked(cluster, lost))
        results.append(client.submit(counted, 2, 1, 0.1))
        wait_until(lambda: is_parked(cluster, results[1]))
    assert counted.runs() == [0, 1, 1, 2]


def test_a_stream_of_scattered_values_does_not_keep_other_results_waiting(start, tmp_path):
    counted, cluster, scattered = counting(tmp_path), start(n_workers=1), []
    with Client(cluster) as client:
        costly = client.map(counted, range(8), size=1, seconds=0.2)

        def scatter_and_look():
            scattered.append(client.scatter(len(scattered)))
            return all(is_parked(cluster, each) for each in costly)

        wait_until(scatter_and_look)


def test_at_a_quota_insurance_is_given_back_and_that_is_said_once(start, tmp_path, caplog):
    counted = counting(tmp_path)
    cluster = start(n_workers=1, park_directory=tmp_path / "park")
    with Client(cluster) as client:
        first = [client.scatter(numpy.full(2 * MIB, n, dtype="uint8")) for n in range(4)]
        wait_until(lambda: all(is_parked(cluster, each) for each in first))
        client.run(failing_writes(errno.EDQUOT))
        later = client.map(counted, range(3), size=10, seconds=0.2)
        wait_until(lambda: "Disk quota exceeded" in caplog.text)
        wait_until(lambda: len(files_in(tmp_path / "park")) == 2)
        assert [each[0] for each in client.gather([*first, *later])] == [0, 1, 2, 3, 0, 1, 2]
    assert caplog.text.count("Disk quota exceeded") == 1


def test_a_chain_of_short_steps_goes_on_from_near_its_end(start, tmp_path, monkeypatch):
    monkeypatch.setattr("jobqueue_core.results.insurance._MUCH_WORK", 1)
    counted, gate = counting(tmp_path), tmp_path / "open"

    def step(before, number):
        return before + int(counted(number, 1, 0 if gate.exists() else 0.08)[0])

    states = [dask.delayed(step)(0, 0)]
    for number in range(1, 250):
        states.append(dask.delayed(step)(states[-1], number))
    cluster = start(n_workers=1, park_directory=tmp_path / "park")
    with Client(cluster) as client:
        total = client.compute(states[-1], optimize_graph=False)
        wait_until(lambda: any(is_parked(cluster, each) for each in states[30:-1]))
        kill_jobs(cluster)
        gate.touch()
        assert total.result() == sum(range(250))
        assert counted.runs().count(30) == 1
        del total
        wait_until(lambda: not files_in(tmp_path / "park"))


def test_a_cheap_result_takes_the_place_of_the_costly_one_that_it_came_from(start, tmp_path):
    counted, park = counting(tmp_path), tmp_path / "park"
    cluster = start(n_workers=1, park_directory=park)
    with Client(cluster) as client:
        costly = client.submit(counted, 1, 2 * MIB, 0.5)
        wait_until(lambda: is_parked(cluster, costly))
        wait(cheap := client.submit(numpy.sum, costly))
        key = costly.key
        costly.release()
        wait_until(lambda: cluster.scheduler.tasks[key].state == "released")
        kill_jobs(cluster)
        assert (cheap.result(), counted.runs()) == (2 * MIB, [1])
        wait_until(lambda: is_parked(cluster, cheap) and len(files_in(park)) == 1)
        assert files_in(park)[0].stat().st_size < MIB
        for value in (1, 2):  # Dask keeps the client that stands for a name.
            client.publish_dataset(mine=(published := client.submit(abs, value)), override=True)
            wait_until(lambda: is_parked(cluster, published))


def test_a_retained_result_and_its_released_input_are_needed_together(start):
    def slow(value):
        time.sleep(0.2)
        return value + 1

    cluster = start(n_workers=1)
    inputs = [dask.delayed(abs)(number) for number in range(12)]
    costly = [dask.delayed(slow)(each) for each in inputs]
    with Client(cluster) as client:
        held = client.compute(costly, optimize_graph=False)
        wait_until(lambda: all(is_parked(cluster, each) for each in held))
        wait(cheap := client.map(abs, held))
        # Only a dataset that has not finished lets another graph use what is retained.
        client.publish_dataset(failed=client.submit(divmod, cheap, 0))
        held.clear()
        wait_until(lambda: len(cluster.scheduler.plugins["jobqueue-parking"].retained) == 12)
        sums = client.compute(list(map(operator.add, inputs, costly)), optimize_graph=False)
        wait(sums, timeout=60)
        assert client.gather(sums) == [2 * n + 1 for n in range(12)]
        del cheap


def test_a_chain_from_scattered_data_outlives_kills_and_then_needs_one_file(start, tmp_path):
    def step(value):
        time.sleep(0.03)
        return value + 1

    cluster = start(n_workers=1, park_directory=tmp_path / "park")
    with Client(cluster) as client:
        value, tasks = client.scatter(0), cluster.scheduler.tasks
        wait_until(lambda: is_parked(cluster, value))
        keys = [(value := client.submit(step, value)).key for _ in range(100)]
        for key in (keys[10], keys[40]):
            wait_until(lambda key=key: getattr(tasks.get(key), "nbytes", -1) >= 0)
            kill_jobs(cluster)
        assert value.result(120) == 100
        wait_until(lambda: list(tasks) == [value.key])
        wait_until(lambda: len(files_in(tmp_path / "park")) == 1)


@pytest.mark.parametrize("ending", ["restart", "cancel"])
def test_consumed_scattered_data_takes_no_memory_and_goes_with_its_work(start, tmp_path, ending):
    cluster = start(n_workers=1, park_directory=tmp_path / "park")
    with Client(cluster) as client:
        source = client.scatter(numpy.ones(9))
        key, total = source.key, client.submit(lambda _: threading.Lock(), source)  # Never parked.
        del source
        wait_until(lambda: not is_on_a_worker(client, key))
        assert cluster.scheduler.tasks[key].state == "memory"
        client.restart() if ending == "restart" else total.cancel()
        wait_until(lambda: not cluster.scheduler.tasks and not files_in(tmp_path / "park"))


def test_insurance_that_was_given_back_is_written_again(start):
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        scattered = client.scatter(5)
        wait_until(lambda: is_parked(cluster, scattered))

        def give_back(dask_scheduler):
            return dask_scheduler.plugins["jobqueue-parking"].give_back(1)

        assert client.run_on_scheduler(give_back)
        wait_until(lambda: is_parked(cluster, scattered))


def test_a_restart_is_not_called_a_crash(start, caplog):
    with Client(start(n_workers=1)) as client:
        wait(result := client.submit(abs, -1))
        client.restart_workers(list(client.nthreads()))
        wait_until(lambda: " of results " in caplog.text)
        assert ("worker was restarted" in caplog.text, result.result()) == (True, 1)
