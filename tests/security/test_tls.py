import asyncio
import socket
import ssl
import stat

import psutil
import pytest
from distributed import Client
from distributed.comm import connect, get_address_host_port
from distributed.security import Security

from jobqueue_core import make_cluster
from jobqueue_core.testing import wait_until


def test_tls_by_default_with_keys_that_stay_in_private_files(start, state_home):
    cluster = start(n_workers=1)
    cluster.wait_for_workers(1)
    assert all(
        a.startswith("tls://")
        for a in [cluster.scheduler_address, *cluster.scheduler_info["workers"]]
    )
    (key,) = state_home.rglob("key.pem")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (key, key.parent, key.parent.parent)]
    assert modes == [0o600, 0o700, 0o700]
    secret = key.read_text().split("\n")[1]
    job = psutil.Process(int(cluster.jobs[0].id))
    seen = [f"{p.cmdline()} {p.environ()}" for p in (job, *job.children(recursive=True))]
    seen += [path.read_text() for path in state_home.rglob("*") if path.is_file() and path != key]
    assert not [text for text in seen if secret in text]
    for stranger in (Security.temporary(), start().security):
        with pytest.raises(OSError, match=r"(?i)ssl|tls|timed out"):
            Client(cluster.scheduler_address, security=stranger, timeout=1)
    cluster.close()
    assert not list(key.parent.parent.rglob("*.pem"))


def test_a_wrong_certificate_is_logged_and_a_hang_up_is_not(start, caplog):
    cluster = start()
    address = get_address_host_port(cluster.scheduler_address)
    with socket.create_connection(address, timeout=60) as leaving:
        leaving.shutdown(socket.SHUT_WR)
        while leaving.recv(1024):
            pass
    ours, hello = cluster.security.get_connection_args("client")["ssl_context"], ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        ours.wrap_bio(ssl.MemoryBIO(), hello).do_handshake()
    with socket.create_connection(address, timeout=60) as killed:
        killed.sendall(hello.read())
        killed.recv(1)  # The rest is unread, so closing resets the connection.
    Client(cluster).close()  # Its handshake comes after theirs.
    assert "handshake failed" not in caplog.text

    stranger = Security.temporary().get_connection_args("client")["ssl_context"]
    with socket.create_connection(address) as line, pytest.raises(OSError, match="CERTIFICATE"):
        stranger.wrap_socket(line)
    wait_until(lambda: "handshake failed" in caplog.text)


def test_a_hang_up_after_the_close_prints_no_traceback(caplog):
    async def hang_up_late():
        cluster = await make_cluster("local", asynchronous=True, dashboard_address="127.0.0.1:0")
        address = get_address_host_port(cluster.scheduler_address)
        reader, writer = await asyncio.open_connection(*address)
        async with Client(cluster, asynchronous=True):  # It is accepted after the other.
            pass
        await cluster.close()
        writer.write_eof()
        await reader.read()
        writer.close()
        await writer.wait_closed()
        while any("_handle_stream" in repr(task) for task in asyncio.all_tasks()):
            await asyncio.sleep(0.01)

    asyncio.run(hang_up_late())
    assert not [record for record in caplog.records if record.exc_info]


def test_a_peer_that_dies_just_before_the_handshake_is_only_a_failed_connection(start):
    async def connect_once_in_vain(address, keys):
        from tornado.tcpclient import _Connector

        async def lose_it(*args, **kwargs):
            _Connector.start = usual
            *_, stream = found = await usual(*args, **kwargs)
            stream.close()
            return found

        usual, _Connector.start = _Connector.start, lose_it
        (await connect(address, **keys)).abort()
        return _Connector.start is usual

    async def from_a_worker(dask_worker):
        return await connect_once_in_vain(dask_worker.address, dask_worker.connection_args)

    cluster = start(n_workers=1)
    with Client(cluster) as client:
        client.wait_for_workers(1)
        assert cluster.sync(connect_once_in_vain, cluster.scheduler_address, client.connection_args)
        assert all(client.run(from_a_worker).values())


def test_a_users_own_security_is_honoured(start):
    security = Security.temporary()
    cluster = start(security=security, n_workers=1)
    with Client(cluster.scheduler_address, security=security) as client:
        assert client.submit(abs, -1).result() == 1


def test_opting_out(start):
    cluster = start(security=False, n_workers=1)
    assert cluster.scheduler_address.startswith("tcp://")
    with Client(cluster.scheduler_address) as client:
        assert client.submit(abs, -1).result() == 1
    with pytest.warns(UserWarning, match="has no TLS"):
        assert start(protocol="tcp://").scheduler_address.startswith("tcp://")


def test_turning_the_dashboard_off_does_not_open_http_to_others(start):
    cluster = start(scheduler_host="127.0.0.2", scheduler_options={"dashboard_address": None})
    assert cluster.scheduler.http_server.address == "127.0.0.1"


def test_one_closed_connection_does_not_break_another(start):
    """It can go wrong only with OpenSSL 3.4 or later, so the remedy is looked for as well."""

    def remedy():
        from tornado.iostream import SSLIOStream

        return SSLIOStream.close_fd.__name__

    async def ask_after_a_broken_pipe(dask_worker):
        address, keys = dask_worker.scheduler.address, dask_worker.connection_args
        healthy, broken = [await connect(address, **keys) for _ in range(2)]
        socket.socket.shutdown(broken.stream.socket, socket.SHUT_WR)
        error = broken.stream.write(b"x").exception().real_error
        assert isinstance(error, OSError)
        assert error.__traceback__ is None  # It would keep the connection's buffers in memory.
        broken.abort()
        await healthy.write({"op": "identity"})
        answer = await healthy.read()
        await healthy.close()
        return answer["type"]

    cluster = start(n_workers=1)
    with Client(cluster) as client:
        client.wait_for_workers(1)
        for nanny in (False, True):
            assert [*client.run(ask_after_a_broken_pipe, nanny=nanny).values()] == ["Scheduler"]
            assert [*client.run(remedy, nanny=nanny).values()] == [remedy()] == ["close_and_clear"]
