"""Tells whether a TCP connection comes from a process of this user on this host.

It does if that user holds the socket at the other end. A socket that has been closed is nobody's,
though Linux shows it as root's. One that has only stopped sending is still its user's.

This file is also run as text in workers, where only Dask may be installed.
"""

import contextlib
import ipaddress
import os
import re
import socket
import struct
import sys
from pathlib import Path

import psutil

_End = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]

# See sock_diag(7). Each message begins with a header of 16 bytes.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
_QUESTION = struct.Struct("=IHH8x BB2xI 4s16s16s4xII")
_ANSWER = struct.Struct("=4xH10x 4x 4s44x 12xII")


def is_from_this_user(connection: socket.socket) -> bool:
    """Where the system does not say, the answer is no."""
    with contextlib.suppress(OSError):
        theirs, ours = _end(*connection.getpeername()[:2]), _end(*connection.getsockname()[:2])
        if sys.platform != "linux":
            return _is_held_by_a_process_of_ours(theirs, ours)
        user = _user_by_lookup(theirs, ours)
        if user is None and _user_by_lookup(ours, theirs) is None:  # So lookups do not work here.
            user = _user_in_tables(theirs, ours)
        return user == os.geteuid()
    return False


def is_loopback(host: str) -> bool:
    return _end(host, 0)[0].is_loopback


def _user_by_lookup(local: _End, remote: _End) -> int | None:
    """Asks Linux for this one socket, which costs the same however many there are."""
    family = socket.AF_INET if local[0].version == 4 else socket.AF_INET6
    ports = struct.pack("!HH", local[1], remote[1])
    header = _QUESTION.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    which = family, socket.IPPROTO_TCP, _ANY, ports, local[0].packed, remote[0].packed, _ANY, _ANY
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_QUESTION.pack(*header, *which))
            answer = kernel.recv(2**13, socket.MSG_DONTWAIT)
        kind, found_ports, user, inode = _ANSWER.unpack_from(answer)
    except (OSError, struct.error):
        return None
    # For want of that socket, Linux gives one that listens on its port.
    return user if kind == _SOCK_DIAG_BY_FAMILY and found_ports == ports and inode else None


def _user_in_tables(local: _End, remote: _End) -> int | None:
    """For a kernel or a sandbox without sock_diag."""
    rows = re.compile(rf": (\w+:{local[1]:04X}) (\w+:{remote[1]:04X}) (.*)")
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        for row in rows.finditer(Path(table).read_text()):
            user, _, inode = map(int, row[3].split()[4:7])
            if inode and (_read(row[1]), _read(row[2])) == (local, remote):
                return user
    return None


def _is_held_by_a_process_of_ours(local: _End, remote: _End) -> bool:
    """macOS shows a user only the sockets of that user's own processes."""
    sockets = "net_connections" if hasattr(psutil.Process, "net_connections") else "connections"
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().effective == os.geteuid():
                for each in getattr(process, sockets)("tcp"):
                    if each.raddr and (_end(*each.laddr), _end(*each.raddr)) == (local, remote):
                        return True
    return False


def _read(text: str) -> _End:
    """The address is in hexadecimal words of 32 bits, each in this machine's byte order."""
    address, port = text.split(":")
    words = struct.unpack(f">{len(address) // 8}I", bytes.fromhex(address))
    return _end(struct.pack(f"={len(words)}I", *words), int(port, 16))


def _end(host: str | bytes, port: int) -> _End:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address, port
