"""Carries a browser's connections to another host's dashboard, through the Dask scheduler's port.

So the dashboard can stay on its host's loopback, and ssh has only one port to reach. To the
dashboard, each relayed connection is its owner's. So the handle relays only those of its own user.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from distributed.comm.core import Comm
from tornado.iostream import IOStream
from tornado.tcpclient import TCPClient
from tornado.tcpserver import TCPServer

from jobqueue_core.security import is_from_this_user, refuse

OPERATION = "jobqueue_dashboard"
_CHUNK_BYTES = 2**16


def listener_on(port: int) -> socket.socket:
    """On loopback. The dashboard's own number is the one that users forward, so it comes first."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return socket.create_server(("127.0.0.1", 0))


async def from_browsers(listener: socket.socket, connect: Callable[[], Awaitable[Comm]]) -> None:
    """The handle's end. It runs until it is cancelled."""

    class Relay(TCPServer):
        """Makes a connection to the owner for each one that it accepts."""

        async def handle_stream(self, stream: IOStream, address: Any) -> None:
            if not is_from_this_user(stream.socket):
                await refuse(stream)
                return
            with contextlib.closing(stream), contextlib.suppress(OSError):
                comm = await connect()
                await comm.write({"op": OPERATION, "is_users": True, "reply": False})
                await _join(comm, stream)

    server = Relay()
    listener.setblocking(False)
    server.add_socket(listener)
    try:
        await asyncio.Event().wait()
    finally:
        server.stop()


async def to_server(comm: Comm, host: str, port: int, *, is_users: bool) -> None:
    """The owner's end of one connection. ``is_users`` is what the handle found out about it."""
    if is_users:
        with contextlib.suppress(OSError):
            await _join(comm, await TCPClient().connect(host, port))
    await comm.close()


async def _join(comm: Comm, stream: IOStream) -> None:
    async def outward() -> None:
        while True:
            await comm.write(await stream.read_bytes(_CHUNK_BYTES, partial=True))

    async def inward() -> None:
        while True:
            await stream.write(await comm.read())

    stream.set_nodelay(True)
    both = [asyncio.create_task(outward()), asyncio.create_task(inward())]
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in both:
            task.cancel()
        stream.close()
        await asyncio.gather(*both, return_exceptions=True)
        await comm.close()
