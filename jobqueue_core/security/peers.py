"""Tells whether a TCP connection comes from a process of this user on this host."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import struct
from pathlib import Path

_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_LOCAL, _REMOTE, _STATE, _OWNER = 1, 2, 3, 7
# Linux shows a socket that has been closed as root's.
_ESTABLISHED = "01"

_End = tuple[str, int]


def is_from_this_user(connection: socket.socket) -> bool:
    """Linux lists the owner of each socket. Elsewhere, the answer is no."""
    with contextlib.suppress(OSError):
        ends = _end(*connection.getpeername()[:2]), _end(*connection.getsockname()[:2])
        for table in _TABLES:
            for row in map(str.split, table.read_text().splitlines()[1:]):
                if (
                    row[_STATE] == _ESTABLISHED
                    and (_read(row[_LOCAL]), _read(row[_REMOTE])) == ends
                ):
                    return int(row[_OWNER]) == os.geteuid()
    return False


def _read(text: str) -> _End:
    """The address is in hexadecimal words of 32 bits, each in this machine's byte order."""
    address, port = text.split(":")
    words = struct.unpack(f">{len(address) // 8}I", bytes.fromhex(address))
    return _end(struct.pack(f"={len(words)}I", *words), int(port, 16))


def _end(host: str | bytes, port: int) -> _End:
    address = ipaddress.ip_address(host)
    return str(getattr(address, "ipv4_mapped", None) or address), port
