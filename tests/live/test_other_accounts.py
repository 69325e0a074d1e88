"""What another Unix account on the same host can do to a cluster: nothing."""

import json
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest

from jobqueue_core import make_cluster

pytestmark = pytest.mark.testbed("slurm")

STRANGER = """
import os, sys
from distributed import Client
from distributed.security import Security
closed, keys, open_one = sys.argv[1:]
own_keys = Security.temporary()
with Client(open_one) as client:  # Imports all that is needed while Python is still readable.
    client.submit(abs, -1).result()
own_keys.get_connection_args("client")
os.setgroups([]); os.setgid(65534); os.setuid(65534)
plain = closed.replace("tls", "tcp")
for address, security in [(open_one, None), (closed, own_keys), (plain, None)]:
    try:
        with Client(address, security=security, timeout=2) as client:
            print("ran", client.submit(abs, -2).result())
    except OSError:
        print("refused")
try:
    open(keys)
except PermissionError:
    print("unreadable")
"""


def test_another_account_can_neither_run_a_task_nor_read_a_key(start):
    shared = Path("/run/shared")  # Open to all, as a scratch folder is.
    shared.mkdir()
    shared.chmod(0o1777)
    cluster = start(n_workers=1, shared_temp_directory=shared)
    control = start(n_workers=1, security=False)
    cluster.wait_for_workers(1)
    (key,) = shared.rglob("key.pem")
    argv = [
        sys.executable,
        "-c",
        STRANGER,
        cluster.scheduler_address,
        key,
        control.scheduler_address,
    ]
    assert (
        subprocess.check_output(argv, text=True, cwd="/") == "ran 2\nrefused\nrefused\nunreadable\n"
    )


VISITOR = """
import contextlib, encodings.idna, json, os, socket, sys
os.setgroups([]); os.setgid(65534); os.setuid(65534)
paths = "/ /health /metrics /sitemap.json /json/identity.json /jobs /statics/css/base.css".split()
requests = [f"GET {path} HTTP/1.0\\r\\n\\r\\n" for path in paths]
requests += ["GET /eventstream HTTP/1.1\\r\\nHost: localhost\\r\\nUpgrade: websocket\\r\\n"
    "Connection: Upgrade\\r\\nSec-WebSocket-Version: 13\\r\\nSec-WebSocket-Key: a2V5\\r\\n\\r\\n"]
def answer(address, request, half_close):
    with socket.create_connection(address, 10) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(request.encode())
        if half_close:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
        return connection.recv(999).partition(b"\\r")[0].decode("latin1")
for address in json.loads(sys.argv[1]):
    answers = {answer(tuple(address), each, half) for each in requests for half in (False, True)}
    print(json.dumps(sorted(filter(None, answers))))
"""


def listening():
    """The test bed has its own network, so all that appears there is of this test."""
    return {each.laddr for each in psutil.net_connections() if each.status == "LISTEN"}


@pytest.mark.parametrize("detach", [False, True])
def test_another_account_gets_nothing_from_any_port(detach, monkeypatch):
    before = listening()
    cluster = make_cluster("slurm", n_workers=1, detach=detach)
    try:
        cluster.wait_for_workers(1)
        links = {cluster.dashboard_link}
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "another")  # A handle there relays.
            links.add(cluster.dashboard_link)
        (worker,) = cluster.scheduler_info["workers"].values()
        links.add(f"http://127.0.0.1:{worker['services']['http']}/status")
        for link in links:
            with urllib.request.urlopen(link.replace("/status", "/health")) as page:
                assert page.read() == b"ok"
        ports = sorted(listening() - before)
        argv = [sys.executable, "-c", VISITOR, json.dumps(ports)]
        answers = subprocess.check_output(argv, text=True, cwd="/").splitlines()
    finally:
        cluster.shutdown()
    assert len(links) == 2 + detach
    assert len(ports) >= len(links) + 3  # The TLS ports of the scheduler, the nanny and the worker.
    for (host, port), answer in zip(ports, map(json.loads, answers), strict=True):
        is_http = f"http://{host}:{port}/status" in links
        assert answer == ["HTTP/1.1 403 Forbidden"] * is_http
