"""Whose connection it is."""

import os
import socket

from jobqueue_core.security.peers import is_from_this_user


def test_a_log_is_only_for_connections_of_this_account(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()), server.accept()[0] as accepted:
            assert is_from_this_user(accepted)
            monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
            assert not is_from_this_user(accepted)
