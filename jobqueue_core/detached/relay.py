"""Carries a browser's connections to another host's dashboard, through the Dask scheduler's port.

So the dashboard can stay on its host's loopback, and ssh has only one port to reach.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
from collections.abc import Awaitable, Callable

from distributed.comm.core import Comm

from jobqueue_core.security import is_from_this_user

OPERATION = "jobqueue_dashboard"
_CHUNK_BYTES = 2**16

_ports_of_other_users: set[int] = set()


def listener_on(port: int) -> socket.socket:
    """On loopback. The dashboard's own number is the one that users forward, so it comes first."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return socket.create_server(("127.0.0.1", 0))


async def from_browsers(listener: socket.socket, connect: Callable[[], Awaitable[Comm]]) -> None:
    """The handle's end. It runs until it is cancelled."""
    server = await asyncio.start_server(functools.partial(_from_browser, connect), sock=listener)
    try:
        await asyncio.Event().wait()
    finally:
        server.close()


async def to_server(comm: Comm, host: str, port: int, *, is_users: bool) -> None:
    """The owner's end of one connection. ``is_users`` is what the handle found out about it."""
    with contextlib.suppress(OSError):
        reader, writer = await asyncio.open_connection(host, port)
        own_port = writer.get_extra_info("sockname")[1]
        if not is_users:
            _ports_of_other_users.add(own_port)
        try:
            await _join(comm, reader, writer)
        finally:
            _ports_of_other_users.discard(own_port)
    await comm.close()


def is_users_connection(connection: socket.socket) -> bool:
    """Of a connection to the dashboard, to which every relayed one looks like this user's."""
    return (
        is_from_this_user(connection) and connection.getpeername()[1] not in _ports_of_other_users
    )


async def _from_browser(
    connect: Callable[[], Awaitable[Comm]],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        is_users = is_from_this_user(writer.get_extra_info("socket"))
        comm = await connect()
        await comm.write({"op": OPERATION, "is_users": is_users, "reply": False})
        await _join(comm, reader, writer)


async def _join(comm: Comm, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    async def outward() -> None:
        while chunk := await reader.read(_CHUNK_BYTES):
            await comm.write(chunk)

    async def inward() -> None:
        while True:
            writer.write(await comm.read())
            await writer.drain()

    both = [asyncio.create_task(outward()), asyncio.create_task(inward())]
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in both:
            task.cancel()
        writer.close()
        await asyncio.gather(*both, return_exceptions=True)
        await comm.close()
