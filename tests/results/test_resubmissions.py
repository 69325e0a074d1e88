"""What a client gives anew is never answered from what we keep in reserve."""

import functools
import operator
import time

import dask
import pytest
from campaigns import noting
from distributed import Client, Event, wait, worker_client
from parked import is_parked, kill_jobs

from jobqueue_core.results.parking import free_on_worker
from jobqueue_core.results.sources import Sources
from jobqueue_core.testing import wait_until


@pytest.fixture
def for_good(monkeypatch):
    """What is in reserve stays there, as it does for as long as its products are not safe."""
    must_stay = Sources._must_stay  # It also has the products written.
    monkeypatch.setattr(Sources, "_must_stay", lambda *arguments: must_stay(*arguments) or True)
    monkeypatch.setattr("jobqueue_core.results.insurance.Insurance._is_needed", lambda *_: True)


def wanted_by(cluster, key):
    return [each.client_key for each in list(cluster.scheduler.tasks[key].who_wants or ())]


def is_only_ours(cluster, key):
    return wanted_by(cluster, key) == ["jobqueue-sources"]


@pytest.mark.parametrize("way", ["scheduler", "direct", "broadcast", "task"])
@pytest.mark.usefixtures("for_good")
def test_a_name_that_is_scattered_again_has_its_new_value(start, monkeypatch, way):
    def in_a_task(number):
        with worker_client() as client:
            value = client.scatter({"value": number})["value"]
            client.publish_dataset(value=value)

    def scatter(number):
        if way == "task":
            client.submit(in_a_task, number).result()
            value = client.get_dataset("value")
            wait_until(lambda: client.id in wanted_by(cluster, "value"))
            client.unpublish_dataset("value")
            return value
        options = {"direct": way == "direct", "broadcast": way == "broadcast"}
        return client.scatter({"value": number}, **options)["value"]

    monkeypatch.setattr(Sources, "_free_memory", lambda *_: None)
    cluster, products = start(n_workers=2, cores=2, processes=2), []
    with Client(cluster) as client:
        client.wait_for_workers(2)
        for number in range(1, 5):
            value = scatter(number)
            step = client.submit(operator.neg, value)  # It has one key in all rounds.
            products.append(client.submit(operator.add, step, 100 * number))
            assert (value.result(), products[-1].result()) == (number, 99 * number)
            del value, step
            wait_until(lambda: is_only_ours(cluster, "value"))
        value = scatter(5)
        wait_until(lambda: all(is_parked(cluster, each) for each in [value, *products]))
        kill_jobs(cluster)
        assert client.submit(list, [*products, value]).result() == [99, 198, 297, 396, 5]


@pytest.mark.parametrize("is_overtaken", [False, True])
@pytest.mark.usefixtures("for_good")
def test_an_order_to_drop_the_old_value_does_not_hit_the_new_one(start, monkeypatch, is_overtaken):
    def drop_then_count(**scattered):
        if is_overtaken:
            free_on_worker(scheduler, ws, "value")
        count(**scattered)

    def answer_late(**news):
        answers.append(news)

    cluster, answers = start(n_workers=1), []
    with Client(cluster) as client:
        scheduler, count = cluster.scheduler, cluster.scheduler.update_data
        answer = scheduler.stream_handlers["release-worker-data"]
        monkeypatch.setitem(scheduler.stream_handlers, "release-worker-data", answer_late)
        product = client.submit(abs, client.scatter({"value": -1})["value"])
        wait_until(lambda: any(news["key"] == "value" for news in answers))
        (ws,) = scheduler.workers.values()
        monkeypatch.setattr(scheduler, "update_data", drop_then_count)
        value = client.scatter({"value": -2})["value"]
        scheduler.loop.add_callback(answer, **next(n for n in answers if n["key"] == "value"))
        assert client.submit(operator.add, value, product).result(30) == -1
        assert ws in scheduler.tasks["value"].who_has


@pytest.mark.parametrize("is_an_input", [False, True])
@pytest.mark.parametrize("source", ["literal", "forgotten"])
@pytest.mark.usefixtures("for_good")
def test_a_task_that_is_submitted_again_after_its_release_runs_again(
    start, tmp_path, source, is_an_input
):
    def read(path):
        time.sleep(0.2)
        return int(path.read_text())

    def argument():
        return client.scatter(file) if source == "forgotten" else file

    (file := tmp_path / "input").write_text("1")
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        scheduler, first = cluster.scheduler, client.submit(read, given := argument())
        key = first.key
        wait_until(functools.partial(is_parked, cluster, first))
        if source == "forgotten":
            cluster.sync(forget, scheduler, given.key)
        wait(product := client.submit(operator.neg, first))
        del first, given
        retained = scheduler.plugins["jobqueue-parking"].retained
        wait_until(lambda: key in retained or is_only_ours(cluster, key))
        file.write_text("100")
        task = dask.delayed(read)(argument(), dask_key_name=key)
        assert (task + 0 if is_an_input else task).compute(optimize_graph=False) == 100
        assert product.result() == -1


async def forget(scheduler, key):
    scheduler.transitions({key: "forgotten"}, "test")


@pytest.mark.parametrize("name", ["value", f"value-{'0' * 32}"])
def test_a_broadcast_replaces_every_copy_and_leaves_none(start, monkeypatch, name):
    monkeypatch.setattr(Sources, "_free_memory", lambda *_: None)
    cluster, products = start(n_workers=3, cores=3, processes=3), []
    with Client(cluster) as client:
        client.wait_for_workers(3)
        for number in range(5):
            value = client.scatter({name: number}, broadcast=True)[name]
            seen = [
                client.submit(abs, value, workers=address, pure=False)
                for address in cluster.scheduler.workers
            ]
            assert client.gather(seen) == [number] * 3
            products += seen
            del value
            wait_until(lambda: name not in cluster.scheduler.tasks or is_only_ours(cluster, name))
        wait_until(lambda: name not in cluster.scheduler.tasks)
        wait_until(
            lambda: not any(client.run(lambda dask_worker: name in dask_worker.data).values())
        )


@pytest.mark.usefixtures("for_good")
def test_a_named_task_that_is_submitted_again_gets_its_new_arguments(start):
    cluster, products = start(n_workers=2, cores=2, processes=2), []
    with Client(cluster) as client:
        client.wait_for_workers(2)
        # On one worker, Dask itself hangs.
        for number, address in enumerate(list(cluster.scheduler.workers), 1):
            value = client.scatter(-number)
            step = client.submit(abs, value, key="step", workers=address)
            products.append(client.submit(operator.mul, step, 10, workers=address, pure=False))
            assert products[-1].result(30) == 10 * number
            del value, step
            wait_until(lambda: cluster.scheduler.tasks["step"].state == "released")


@pytest.mark.usefixtures("for_good")
def test_a_lost_product_is_not_made_again_from_the_new_value(start):
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        value = client.scatter({"value": -1})["value"]
        wait(product := client.submit(abs, value, resources={"CORES": 1}))
        del value
        wait_until(lambda: is_only_ours(cluster, "value"))
        cluster.sync(lose_and_hold_back, cluster.scheduler, product.key)
        assert client.scatter({"value": -2})["value"].result() == -2
        wait_until(product.cancelled)


async def lose_and_hold_back(scheduler, key):
    scheduler.tasks[key].worker_restrictions = {"one that has yet to start"}
    scheduler.transitions({key: "released"}, "test")


@pytest.mark.parametrize("is_scattered_again", [False, True])
def test_a_failed_dataset_keeps_its_scattered_value_and_its_steps(
    start, tmp_path, caplog, is_scattered_again
):
    def last(number):
        return number + int((tmp_path / "late").read_text())

    step, cluster = noting(tmp_path), start(n_workers=1)
    with Client(cluster) as client:
        parking = cluster.scheduler.plugins["jobqueue-parking"]
        total = client.submit(last, client.submit(step, client.scatter({"value": 1})["value"], 0.3))
        client.publish_dataset(total=total)
        wait_until(lambda: total.status == "error" and parking.retained)
        if is_scattered_again:
            client.scatter({"value": 1})
            assert "'value' is scattered again while unfinished work" in caplog.text
        (tmp_path / "late").write_text("10")
        client.retry(total)
        assert (total.result(30), step.runs()) == (11, {1: 1})


def test_a_parent_that_asks_again_gets_a_kept_child_only_once(start, tmp_path):
    def poll():
        with worker_client() as client:
            while True:
                child = client.submit(lambda: time.sleep(0.3) or file.read_text(), key="read")
                if child.result() == "done":
                    return True
                if not Event("cut short").is_set():
                    Event("polled").set()
                    time.sleep(600)
                del child
                wait_until(lambda: "read" not in client.who_has())

    (file := tmp_path / "state").write_text("waiting")
    cluster = start(n_workers=1)
    with Client(cluster) as client:
        parent = client.submit(poll)
        assert Event("polled").wait(60)
        wait_until(lambda: "read" in cluster.scheduler.plugins["jobqueue-parking"]._store.place_of)
        file.write_text("done")
        Event("cut short").set()
        kill_jobs(cluster)
        assert parent.result(100)
