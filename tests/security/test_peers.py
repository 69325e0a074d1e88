"""Whose connection it is."""

import contextlib
import os
import socket
import struct
import sys
from types import SimpleNamespace

import pytest

from jobqueue_core.security import peers
from jobqueue_core.security.peers import is_from_this_user

# Where the server listens, and the address to which the client connects.
FAMILIES = [
    ("127.0.0.1", "127.0.0.1"),
    ("127.0.0.2", "127.0.0.2"),
    ("::1", "::1"),
    ("127.0.0.1", "::ffff:127.0.0.1"),
    ("::ffff:127.0.0.1", "127.0.0.1"),
]


@pytest.fixture(params=["sock_diag", "tables", "psutil"], autouse=True)
def way(request, monkeypatch):
    if request.param == "sock_diag":  # The tables grow with the host's sockets, and stay unread.
        monkeypatch.delattr(peers, "_user_in_tables")
    elif request.param == "tables":
        monkeypatch.setattr(peers, "_NETLINK_SOCK_DIAG", -1)
    else:
        monkeypatch.setattr(sys, "platform", "darwin")


@contextlib.contextmanager
def connection(listening="127.0.0.1", target="127.0.0.1"):
    family = socket.AF_INET6 if ":" in listening else socket.AF_INET
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        if ":" in listening + target:
            pytest.skip("This host has no IPv6.")
    with socket.socket(family) as server:
        server.bind((listening, 0))
        server.listen()
        with socket.create_connection((target, server.getsockname()[1])) as client:
            with server.accept()[0] as accepted:
                yield client, accepted


@pytest.mark.parametrize("addresses", FAMILIES)
def test_a_connection_is_its_users_until_it_is_closed(addresses):
    with connection(*addresses) as (client, accepted):
        assert is_from_this_user(accepted)
        client.shutdown(socket.SHUT_WR)
        assert accepted.recv(1) == b""
        assert is_from_this_user(accepted)
        client.close()
        assert not is_from_this_user(accepted)


def test_it_is_no_other_users(monkeypatch):
    with connection() as (_, accepted):
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert not is_from_this_user(accepted)


@pytest.mark.parametrize("reset", [False, True])
def test_a_socket_that_was_closed_at_once_is_not_roots(reset, monkeypatch):
    with connection() as (client, accepted):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
        client.close()
        monkeypatch.setattr(os, "geteuid", lambda: 0)
        assert not is_from_this_user(accepted)


def test_a_listener_of_ours_on_the_peers_port_does_not_vouch_for_it(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with connection() as (_, accepted):
            ends = {"getpeername": listener.getsockname, "getsockname": accepted.getsockname}
            monkeypatch.setattr(peers, "_user_in_tables", lambda *ends: None, raising=False)
            assert not is_from_this_user(SimpleNamespace(**ends))
