"""Who gets an answer from the HTTP ports. tests/live/test_other_accounts.py has a real stranger."""

import os
import socket
import urllib.error
import urllib.request

import dask.config
import pytest
from distributed import Client, Scheduler

from jobqueue_core.dask_features import Features
from jobqueue_core.security import http_guard


def get(port, path="/health", host="127.0.0.1"):
    try:
        with urllib.request.urlopen(f"http://{host}:{port}{path}", timeout=20) as page:
            return page.status, page.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()


def port_of_worker(cluster):
    cluster.wait_for_workers(1)
    (worker,) = cluster.scheduler_info["workers"].values()
    ((name, port),) = worker["services"].items()
    assert (name == "dashboard") == ("--no-dashboard" not in cluster.job_script())  # No dead link.
    return port


@pytest.fixture
def as_a_stranger(monkeypatch):
    return lambda: monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)


@pytest.mark.parametrize("address", ["127.0.0.1:0", "localhost:0", None])
def test_a_dashboard_on_loopback_answers_only_its_user(start, as_a_stranger, address):
    server = start(scheduler_options={"dashboard_address": address}).scheduler.http_server
    host = "[::1]" if ":" in server.address else server.address
    assert get(server.port, host=host) == (200, "ok")
    as_a_stranger()
    for path in ("/health", "/json/identity.json", "/jobs", "/no/such/page"):
        why = "This port answers only the account that started the Dask cluster.\n"
        assert get(server.port, path, host) == (403, why)


def test_the_very_first_connection_is_checked(start, monkeypatch):
    early = socket.socket()

    class Visited(Scheduler):
        def __init__(self, **options):
            super().__init__(**options)
            early.connect(("127.0.0.1", self.http_server.port))
            early.sendall(b"GET /health HTTP/1.0\r\n\r\n")

    monkeypatch.setattr(http_guard, "is_from_this_user", lambda connection: False)
    with early:
        start(scheduler_cls=Visited)
        assert early.recv(12) == b"HTTP/1.1 403"


def test_a_shared_dashboard_stays_open_but_for_its_logs(start, as_a_stranger):
    port = start(dashboard_address=":0").scheduler.http_server.port
    assert get(port, "/jobs/logs/a-1-1")[0] == 404
    as_a_stranger()
    assert [get(port, path)[0] for path in ("/jobs", "/jobs/logs/a-1-1")] == [200, 403]


@pytest.mark.parametrize(("flags", "status"), [([], 403), (["--dashboard-address :0"], 200)])
def test_a_worker_answers_others_only_if_the_user_shares_its_port(start, flags, status):
    with dask.config.set({"distributed.worker.http.routes": ["distributed.http.health"]}):
        cluster = start(n_workers=1, worker_extra_args=flags)
    port = port_of_worker(cluster)
    assert get(port) == (200, "ok")
    assert get(port, "/statics/css/base.css")[0] == 404
    with Client(cluster) as client:
        client.run(exec, "import os; os.geteuid = lambda: -1", {})
    assert get(port)[0] == status


def test_without_dasks_names_the_user_is_told_and_a_worker_has_no_routes(
    start, monkeypatch, caplog
):
    missing = ("scheduler:http_server.handle_stream", "distributed.http.utils:get_handlers")
    monkeypatch.setattr(Features, "_exists", lambda _, name: name not in missing)
    assert get(port_of_worker(start(n_workers=1)))[0] == 404
    assert "other accounts on this host can read the dashboard" in caplog.text


EARLY_VISIT = """
import asyncio, socket
async def dask_setup(worker):
    worker.early = socket.create_connection(("127.0.0.1", worker.http_server.port), 20)
    worker.early.sendall(b"GET /health HTTP/1.1\\r\\nHost: localhost\\r\\n\\r\\n")
    worker.first_answer = await asyncio.to_thread(worker.early.recv, 9999)
"""


def test_who_comes_before_a_workers_guard_gets_no_route_and_is_cut_off(start, tmp_path):
    (tmp_path / "early.py").write_text(EARLY_VISIT)
    cluster = start(n_workers=1, worker_extra_args=[f"--preload {tmp_path}/early.py"])
    with Client(cluster) as client:
        client.wait_for_workers(1)
        seen = client.run(lambda dask_worker: (dask_worker.first_answer, dask_worker.early.recv(1)))
    ((first, rest),) = seen.values()
    assert (first[:12], rest) == (b"HTTP/1.1 404", b"")
