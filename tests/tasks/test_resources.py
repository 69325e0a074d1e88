"""Tasks that say what they need."""

import os
import time

import dask
import pytest
from distributed import Client, Event, NannyPlugin, WorkerPlugin, get_worker, wait, worker_client

from jobqueue_core import ConfigError
from jobqueue_core.testing import wait_until


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr("jobqueue_core.tasks.hopeless._PATIENCE", 2)


def pools_with_jobs(cluster):
    return {job.pool for job in cluster.jobs}


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({"gpus": 1}, "GPU"),
        ({"worker_extra_args": ["--resources", "'disk=1,other=2'"]}, "disk"),
        ({"job_script_prologue": "export DASK_DISTRIBUTED__WORKER__RESOURCES__SEAT=1"}, "SEAT"),
        ({"job_script_prologue": "source {folder}/seat.sh"}, "seat"),
    ],
)
def test_they_call_for_jobs_and_spread_over_them(start, tmp_path, given, name):
    def hold(number):
        Event(f"began {number}").set()
        Event("go").wait()
        return get_worker().name

    (tmp_path / "seat.sh").write_text("export DASK_DISTRIBUTED__WORKER__RESOURCES__SEAT=1\n")
    given = {k: v.format(folder=tmp_path) if isinstance(v, str) else v for k, v in given.items()}
    cluster = start(cores=4, processes=1, **given)
    cluster.adapt(maximum_jobs=2, interval="100ms", target_duration="500ms")
    with Client(cluster) as client:
        futures = client.map(hold, range(2), resources={name: 1})
        assert all(Event(f"began {number}").wait(90) for number in range(2))
        Event("go").set()
        assert len(set(client.gather(futures))) == 2


@pytest.mark.parametrize("order", [["small", "large"], ["large", "small"]])
def test_a_list_of_pools_gets_a_job_in_the_one_that_a_task_fits(start, order):
    cluster = start(pools={"small": {"memory": "700MiB"}, "large": {"memory": "3GiB"}})
    cluster.scale(jobs=1, pool="small")
    with Client(cluster) as client:
        earlier = client.submit(os.getpid, pure=False)
        pid = earlier.result()
        cluster.adapt(pool=order, minimum_jobs=1, maximum_jobs=1, interval="100ms")
        assert client.submit(abs, earlier, resources={"MEMORY": 2e9}).result() == pid
    small, large = cluster.jobs
    assert (small.pool, large.pool) == ("small", "large")
    assert small.ended_at <= large.started_at


def test_a_task_is_named_if_a_scaled_list_has_jobs_only_in_other_pools(start, caplog):
    cluster = start(pools={"small": {"memory": "700MiB"}, "large": {"memory": "3GiB"}})
    cluster.scale(jobs=1, pool="small")
    with Client(cluster) as client:
        client.wait_for_workers(1)
        cluster.scale(jobs=1, pool=["large", "small"])
        waiting = client.submit(abs, 1, resources={"MEMORY": 2e9})
        wait_until(lambda: "Pool 'large' could run it, but gets no jobs" in caplog.text)
        assert waiting.status == "pending"


def test_memory_and_cores_choose_the_first_pool_that_has_them(start):
    def offered():
        return get_worker().state.total_resources

    pools = {
        "small": {"memory": "700MiB"},
        "large": {"memory": "3GiB", "cores": 4, "processes": 1, "threads_per_worker": 1},
        "larger": {"memory": "9GiB", "resources": {"CORES": 64}},
    }
    cluster = start(pools=pools)
    for pool in pools:
        cluster.adapt(pool=pool, maximum_jobs=1, interval="100ms")
    with Client(cluster) as client:
        with dask.annotate(resources={"MEMORY": 2e9}):
            task = dask.delayed(offered)()
        assert task.compute() == {"MEMORY": 3 * 2**30, "CORES": 4}
        assert pools_with_jobs(cluster) == {"large"}
        assert client.submit(offered, resources={"CORES": 5}).result()["CORES"] == 64


def test_plain_tasks_neither_call_for_a_dearer_pool_nor_keep_its_job(start):
    cluster = start(
        pools={"cpu": {}, "gpu": {"gpus": 1}, "large": {"memory": "9GiB"}}, memory="1GiB"
    )
    for pool in ("cpu", "gpu", "large"):
        cluster.adapt(pool=pool, maximum_jobs=1, interval="100ms")
    with Client(cluster) as client:
        naps = client.map(time.sleep, [0.2] * 2000, pure=False)
        wait(naps[0])
        wait(client.submit(os.getpid, resources={"GPU": 1}))
        wait_until(lambda: [job for job in cluster.jobs if job.pool == "gpu" and job.ended_at])
        assert (pools_with_jobs(cluster), naps[-1].done()) == ({"cpu", "gpu"}, False)


def test_one_that_the_user_put_first_is_not_passed_by_smaller_ones(start):
    def nap():
        time.sleep(0.3)
        return time.monotonic()

    cluster = start(cores=2, processes=1, n_workers=1)
    with Client(cluster) as client:
        small = [client.submit(nap, pure=False, resources={"CORES": 1}) for _ in range(12)]
        wait(small[0])
        large = client.submit(nap, pure=False, resources={"CORES": 2}, priority=1)
        assert large.result() < sorted(client.gather(small))[-3]


def test_one_that_nothing_can_run_is_named_and_no_job_is_paid_for(start, caplog):
    cluster = start(pools={"cpu": {"memory": "1GiB"}, "gpu": {"gpus": 1, "memory": "2GiB"}})
    cluster.adapt(pool="cpu", maximum_jobs=1, interval="100ms")
    with Client(cluster) as client:
        unscaled = client.submit(abs, -1, resources={"GPU": 1})
        hopeless = {
            r"\{'gpu': 1\}.*'gpu' has CORES=1, GPU=1.*Did you mean 'GPU'": {
                "resources": {"gpu": 1}
            },
            r"workers=\['gpu'\].*no such worker.*resources=": {"workers": ["gpu"]},
            r"MEMORY=1073741824 \(1.00 GiB\).*Ask for less": {"resources": {"MEMORY": 3e9}},
            "as a number": {"resources": {"MEMORY": "2GB"}},
        }
        futures = [client.submit(abs, 1, pure=False, **asked) for asked in hopeless.values()]
        for future, words in zip(futures, hopeless, strict=True):
            with pytest.raises(ConfigError, match=words):
                future.result()
        wait_until(lambda: "cluster.adapt(pool='gpu', maximum_jobs" in caplog.text)
        assert (cluster.jobs, unscaled.status) == ([], "pending")
        cluster.scale(1, pool="gpu")
        assert unscaled.result() == 1
    assert caplog.text.count("could run it, but gets no jobs") == 1


@pytest.mark.parametrize("kind", [WorkerPlugin, NannyPlugin])
def test_a_plugin_that_fails_in_a_later_job_is_reported(start, caplog, kind):
    class Licence(kind):
        name = "licence"

        def setup(self, **server):
            raise OSError("no seat is free")

    cluster = start()
    with Client(cluster) as client:
        client.register_plugin(Licence())
        cluster.scale(1)
        wait_until(lambda: "licence failed to setup in a job" in caplog.text)
    assert "no seat is free" in caplog.text


def test_a_quick_run_of_their_kind_does_not_pile_them_on_one_worker(start):
    def train(number):
        Event(f"began {number}").set()
        return number and Event("go").wait()

    cluster = start(cores=4, processes=1, gpus=1, n_workers=1)
    with Client(cluster) as client:
        client.submit(train, 0, resources={"GPU": 1}).result()
        futures = client.map(train, [1, 2], resources={"GPU": 1})
        cluster.scale(2)
        assert all(Event(f"began {number}").wait(60) for number in (1, 2))
        Event("go").set()
        wait(futures)


def test_one_whose_parent_holds_what_it_needs_is_named(start, caplog):
    def parent():
        with worker_client() as client:
            return client.submit(abs, 1, resources={"GPU": 1}).result()

    cluster = start(gpus=1, n_workers=1)
    with Client(cluster) as client:
        future = client.submit(parent, resources={"GPU": 1})
        wait_until(lambda: "Tasks that have started tasks hold all of that" in caplog.text)
        cluster.scale(2)
        assert future.result() == 1


def test_one_that_only_an_unseen_prologue_could_serve_is_named(start, caplog):
    cluster = start(job_script_prologue=["source /dev/null", "sleep 600"])
    cluster.adapt(maximum_jobs=1, interval="100ms")
    with Client(cluster) as client:
        _future = client.submit(abs, 1, resources={"gpu": 1})
        wait_until(lambda: "No pool is known to have that" in caplog.text)
