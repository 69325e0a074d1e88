"""The handle of ``connect``, on a cluster that this same process holds."""

import gc
import inspect
import re
import threading
import urllib.error
import urllib.request

import pytest
from distributed import Client
from distributed.exceptions import WorkerStartTimeoutError

from jobqueue_core import (
    BudgetError,
    ConfigError,
    JobFailedError,
    JobqueueCluster,
    JobqueueError,
    connect,
    make_cluster,
)
from jobqueue_core.cluster.pool import Pool
from jobqueue_core.detached import link, relay, service
from jobqueue_core.detached.handle import RunningCluster
from jobqueue_core.testing import wait_until
from jobqueue_core.version import __version__


def test_it_has_every_public_method_and_property_of_the_cluster():
    members = inspect.getmembers(JobqueueCluster, lambda m: callable(m) or isinstance(m, property))
    assert [n for n, _ in members if n[0] != "_" and not hasattr(RunningCluster, n)] == []


def test_it_steers_pools_and_shows_what_the_cluster_does(start):
    pools = {"good": {}, "bad": {"python": "false", "processes": 2, "cores": 2}}
    cluster = start(name="mine", pools=pools)
    with connect("mine") as handle, Client(handle) as client:
        with pytest.raises(ConfigError, match="Say which pool"):
            handle.scale(1)
        handle.scale(1, pool="good")
        wait_until(lambda: len(handle.scheduler_info["workers"]) == 1)  # As dask-ctl does.
        assert handle.jobs == cluster.jobs
        assert handle.job_script("bad") == cluster.job_script("bad")
        assert handle.dashboard_link == cluster.dashboard_link
        assert set(handle.get_logs()) == {"Cluster", "Scheduler", *client.nthreads()}
        assert f"<td>{cluster.jobs[0].id}</td><td>good</td><td>running</td>" in handle._repr_html_()
        with pytest.raises(WorkerStartTimeoutError):
            handle.wait_for_workers(2, timeout=0.1)

        with pytest.warns(UserWarning, match="Keeping to the maximum"):
            adapting = handle.adapt(pool="bad", minimum=3, maximum=3)
        assert (adapting.minimum, adapting.maximum) == (2, 2)
        with pytest.raises(JobFailedError, match="exit code 1"):
            client.wait_for_workers(2)
        adapting.stop()
        assert "adaptive" not in handle._scaling_status()
    assert (handle.status.name, cluster.status.name) == ("closed", "running")
    with pytest.raises(JobqueueError, match="This handle is closed"):
        handle.scale(0, pool="good")
    with connect("mine"):
        pass
    assert cluster.status.name == "running"
    RunningCluster.from_name("mine").close()  # As dask-ctl expects.
    assert [job.state.ended for job in cluster.jobs] == [True] * len(cluster.jobs)
    wait_until(lambda: cluster.status.name == "closed")


def test_it_has_the_budget_the_report_and_a_target_for_several_pools(start):
    cluster = start(name="mine", pools={"a": {}, "b": {}}, max_core_hours=0)
    with connect("mine") as handle, Client(handle) as client:
        adapting = handle.adapt(pool=["a", "b"], maximum_jobs=1)
        future = client.submit(abs, -1)
        with pytest.raises(BudgetError):
            future.result()
        with pytest.raises(ConfigError, match="max_core_hours='lots'"):
            handle.max_core_hours = "lots"
        handle.max_core_hours = 5
        assert future.result() == 1
        assert handle.max_core_hours == cluster.max_core_hours == 5
        assert handle.report().pools["a"].jobs_started == 1
        adapting.stop()
        assert "adaptive" not in handle._scaling_status()

        controls = handle._widget().children[-1].children[-1]
        assert handle._widget().children[-1].children[-2] is not controls
        _, jobs, scale, *_ = controls.children[1].children
        jobs.value = 1
        scale.click()
        wait_until(lambda: "b" in [job.pool for job in cluster.jobs])


def test_the_dashboard_of_another_host_is_relayed_for_this_user_alone(start, monkeypatch):
    cluster = start(name="mine", n_workers=1)
    cluster.wait_for_workers(1)
    handle = connect("mine")
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert handle.dashboard_link != cluster.dashboard_link
    with urllib.request.urlopen(handle.dashboard_link.replace("/status", "/jobs")) as page:
        assert b"Jobs of mine" in page.read()
    log_link = re.search(r'href="([^"]+/jobs/logs/[^"]+)', handle._repr_html_())[1]
    assert log_link.startswith(handle.dashboard_link.removesuffix("status"))
    with urllib.request.urlopen(log_link) as page:
        assert b"Start worker at" in page.read()
    monkeypatch.setattr(relay, "is_from_this_user", lambda connection: False)
    for address in (log_link, handle.dashboard_link.replace("/status", "/health")):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(address)


def test_a_handle_that_is_dropped_hangs_up_and_one_that_is_kept_hears_of_the_end(start, caplog):
    cluster = start(name="mine")
    kept, dropped = connect("mine"), connect("mine")
    assert len(service.Service.of(cluster)._peers) == 2
    del dropped
    wait_until(lambda: gc.collect() >= 0 and len(service.Service.of(cluster)._peers) == 1)
    cluster.close()
    wait_until(lambda: kept.status.name == "closed")
    assert caplog.messages.count("The cluster 'mine' has ended.") == 1


@pytest.mark.parametrize("owner", ["of an earlier release", __version__])
def test_with_another_protocol_it_names_the_versions_and_changes_nothing(start, monkeypatch, owner):
    cluster = start(name="mine", job_script_prologue="sleep 600")
    if owner == __version__:
        monkeypatch.setattr(link, "PROTOCOL", service.PROTOCOL + 1)
    else:
        del cluster.scheduler.handlers[service.ATTACH]
        del cluster.scheduler.task_metadata[service.ATTACH]
    with pytest.raises(JobqueueError, match=f"runs jobqueue-core {owner}, and this process has"):
        connect("mine")
    assert cluster.status.name == "running"


def test_a_method_that_an_older_owner_lacks_is_named(start):
    with Client(start(name="mine")) as client:
        client.restart()  # The owner must still be known as one that takes calls.
    with pytest.raises(JobqueueError, match="which has no newer_method"):
        connect("mine")._call("newer_method")


def test_handles_on_a_running_cluster_share_one_thread(start):
    start(name="mine")
    handles = [connect("mine")]
    threads = threading.active_count()
    handles += [connect("mine") for _ in range(10)]
    assert threading.active_count() < threads + 5


def test_a_message_that_cannot_be_read_ends_the_connection_and_not_the_cluster(start, caplog):
    start(name="mine")
    handle = connect("mine")
    link.in_background(handle._link._send({"call": "but no id"})).result()
    wait_until(lambda: handle._link.why_closed)
    assert "cannot read: KeyError('id')" in caplog.text
    assert connect("mine").n_workers == 0


def test_a_message_of_a_later_release_is_passed_over(start):
    start(name="mine")
    handle = connect("mine")
    link.in_background(handle._link._send({"newer": True})).result()
    assert handle.n_workers == 0


@pytest.mark.parametrize("error", [OSError("stale"), JobqueueError("stale")])
def test_a_close_that_fails_is_raised_by_the_handle(monkeypatch, error):
    async def fail(pool, log):
        await end(pool, log)
        raise error

    cluster, end = make_cluster("local", name="mine", dashboard_address=":0"), Pool.end
    monkeypatch.setattr(Pool, "end", fail)
    with pytest.raises(JobqueueError, match=r"'mine' failed as it closed: .*stale"):
        connect("mine").shutdown()
    wait_until(lambda: cluster.status.name == "closed")


def test_a_connection_that_breaks_during_a_close_is_not_taken_for_the_end(start, monkeypatch):
    cluster = start(name="mine")
    handle = connect("mine")
    (peer,) = service.Service.of(cluster)._peers
    with monkeypatch.context() as patch:
        patch.setattr(cluster, "close", peer._comm.abort)
        with pytest.raises(JobqueueError, match="connection to the cluster 'mine' is lost"):
            handle.shutdown()
