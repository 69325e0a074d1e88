"""Tasks that take more memory than their workers have."""

import sys
import time
from collections import Counter

import pytest
from distributed import Client, KilledWorker, get_worker, wait, worker_client
from parked import is_parked

from jobqueue_core.testing import wait_until


@pytest.fixture
def simulate(tmp_path):
    def simulate(number, mib=0, seconds=0.1):
        with (tmp_path / "runs").open("a") as runs:
            runs.write(f"{number}\n")
        held = b"x" * (mib * 2**20)
        time.sleep(seconds if not mib else max(seconds, 1))
        return len(held) // 2**20

    simulate.runs = lambda: Counter(map(int, (tmp_path / "runs").read_text().split()))
    return simulate


def test_tasks_that_fit_only_alone_all_finish_and_then_run_fewer_at_once(start, simulate):
    cluster = start(cores=4, processes=1, memory="600MiB", n_workers=1)
    with Client(cluster) as client:
        assert client.gather(client.map(simulate, range(18), mib=180)) == [180] * 18
    assert max(simulate.runs().values()) <= 3
    assert simulate.runs().total() <= 18 + 4 + 2


def test_one_that_never_fits_fails_alone_and_says_what_to_add(start, simulate, caplog):
    cluster = start(cores=4, processes=1, memory="400MiB", n_workers=1)
    with Client(cluster) as client:
        sleepers = client.map(simulate, range(3), seconds=3)
        hog = client.submit(simulate, 3, 500, 60)
        words = r"reached \d+.* limit of 400.00 MiB.*\"large\": \{\"memory\": \"2GiB\""
        with pytest.raises(KilledWorker, match=words):
            hog.result()
        assert client.gather(sleepers) == [0] * 3
        kind = cluster.report().tasks["simulate"]
    assert max(simulate.runs().values()) == 2
    assert (kind.failures, kind.advice) == (1, ("a pool whose workers have more than 400.00 MiB",))
    assert "ask it for a warning signal" not in caplog.text


def test_in_a_sweep_only_the_large_move_and_nothing_else_is_repeated(
    start, simulate, caplog, tmp_path
):
    def run(number, mib):
        (tmp_path / f"{number}.began").touch()
        wait_until(lambda: not mib or (tmp_path / f"{number}.may").exists(), 200)
        return simulate(number, mib, 0.2)

    def let_the_large_go_on():
        """What has ended in the last second may not have been written yet."""
        began = {int(path.stem) for path in tmp_path.glob("*.began")}
        if all(sizes[number] or is_parked(cluster, futures[number]) for number in began):
            for number in began:
                (tmp_path / f"{number}.may").touch()
        tasks, lessons = cluster.scheduler.tasks, cluster.scheduler.plugins["jobqueue-lessons"]
        large = [tasks.get(futures[number].key) for number in (20, 40)]
        if all(ts and lessons.learned(ts).memory for ts in large):
            (tmp_path / "open").touch()
        return all(future.done() for future in futures)

    sizes = [500 if number in (20, 40) else 0 for number in range(60)]
    # Until both have moved. An idle large worker would otherwise take the second at its first run.
    gate = f"until [ -e {tmp_path}/open ]; do sleep 0.2; done"
    large = {"memory": "2GiB", "job_script_prologue": gate, "startup_timeout": "10m"}
    cluster = start(pools={"small": {"memory": "400MiB"}, "large": large})
    for pool in ("small", "large"):
        cluster.adapt(pool=pool, maximum_jobs=1, interval="100ms")
    with Client(cluster) as client:
        futures = client.map(run, range(60), sizes, key="simulate")
        wait_until(let_the_large_go_on, 300)
        assert client.gather(futures) == sizes
        report = cluster.report()
    runs = simulate.runs()
    assert (max(runs.values()) <= 4, {n for n in runs if runs[n] > 1}) == (True, {20, 40}), runs
    assert caplog.text.count("400.00 MiB of a worker in pool 'small', so it moves to pool") == 1
    assert "warning signal" not in caplog.text
    kind = report.tasks["simulate"]
    assert (kind.failures, kind.repeats >= 2, kind.peak_memory > 500 * 2**20) == (0, True, True)
    assert kind.advice[0].endswith("e9}, for the 2 that had to move")
    assert "memory" not in report.pools["small"].suggestions
    assert "Peak memory" in repr(report).partition("\nTask  ")[2]


def test_a_memory_error_or_large_inputs_move_a_task_too(start):
    def limit():
        from distributed import get_worker

        return get_worker().memory_manager.memory_limit

    def under_ulimit():
        if limit() < 2**30:
            raise MemoryError
        return limit()

    class Claims:
        def __sizeof__(self):
            return 150 * 2**20

    def never():
        raise MemoryError("too much")

    cluster = start(
        pools={"small": {"memory": "400MiB", "n_workers": 1}, "large": {"memory": "2GiB"}}
    )
    cluster.adapt(pool="large", maximum_jobs=1, interval="100ms")
    with Client(cluster) as client:
        inputs = [client.submit(Claims, pure=False) for _ in range(3)]
        assert client.submit(lambda *_: limit(), *inputs).result() == 2**31
        assert client.submit(under_ulimit).result() == 2**31
        with pytest.raises(MemoryError, match="too much"):
            client.submit(never).result()


@pytest.mark.parametrize("cores", [1, 3])
def test_tasks_that_were_already_sent_when_their_kind_moved_follow_it(start, cores):
    def under_ulimit(number):
        if get_worker().memory_manager.memory_limit < 2**30:
            raise MemoryError
        return number

    small = {"memory": "400MiB", "cores": cores, "processes": 1, "n_workers": 1}
    cluster = start(pools={"small": small, "large": {"memory": "2GiB"}})
    cluster.adapt(pool="large", maximum_jobs=1, interval="100ms")
    with Client(cluster) as client:
        assert client.gather(client.map(under_ulimit, range(30))) == list(range(30))


def test_a_worker_that_is_paused_for_good_is_restarted_and_keeps_its_results(
    start, simulate, caplog, monkeypatch
):
    def leak():
        import psutil

        sys.kept = b"x" * int(0.86 * 500 * 2**20 - psutil.Process().memory_info().rss)

    monkeypatch.setattr("jobqueue_core.tasks.useless._PAUSED_FOR_GOOD", 2)
    cluster = start(memory="500MiB", n_workers=1)
    with Client(cluster) as client:
        wait([earlier := client.submit(simulate, 1, seconds=0), client.submit(leak)])
        wait_until(lambda: not cluster.scheduler.running)
        assert client.submit(abs, earlier).result() == 0
    assert (simulate.runs(), len(cluster.jobs)) == ({1: 1}, 1)
    assert caplog.text.count("Such workers are restarted") == 1


def test_what_a_kind_has_learned_leaves_none_of_it_without_a_pool(start):
    def run(is_large, *_):
        if is_large and get_worker().memory_manager.memory_limit < 2**30:
            raise MemoryError
        return is_large

    small = {"memory": "400MiB", "resources": {"seat": 1}, "n_workers": 1}
    cluster = start(pools={"small": small, "large": {"memory": "2GiB"}})
    cluster.adapt(pool="large", maximum_jobs=1, interval="100ms")
    with Client(cluster) as client:
        large = client.map(run, [True] * 3, key=[("run", n) for n in range(3)])
        assert client.gather(large) == [True] * 3
        assert not client.submit(run, False, key=("run", 3), resources={"seat": 1}).result(30)


def test_a_parent_is_not_blamed_for_its_childs_memory_error(start, simulate):
    def child():
        raise MemoryError

    def parent():
        simulate(1, seconds=0)
        with worker_client() as client:
            return client.submit(child).result()

    cluster = start(
        pools={"small": {"memory": "400MiB", "n_workers": 1}, "large": {"memory": "2GiB"}}
    )
    cluster.adapt(pool="large", maximum_jobs=1, interval="100ms")
    with Client(cluster) as client, pytest.raises(MemoryError):
        client.submit(parent).result(60)
    assert simulate.runs() == {1: 1}


def test_a_worker_that_is_paused_under_a_waiting_parent_is_restarted(start, tmp_path, monkeypatch):
    def leak_once():
        import psutil

        if not (tmp_path / "leaked").exists():
            (tmp_path / "leaked").touch()
            sys.kept = b"x" * int(0.86 * 500 * 2**20 - psutil.Process().memory_info().rss)
            wait_until(lambda: get_worker().status.name == "paused")

    def parent():
        with worker_client() as client:
            return client.submit(bool, client.submit(leak_once)).result()

    monkeypatch.setattr("jobqueue_core.tasks.useless._PAUSED_FOR_GOOD", 2)
    with Client(start(memory="500MiB", n_workers=1)) as client:
        assert client.submit(parent).result(60) is False
