"""Makes an HTTP server on loopback refuse every connection that is not this user's.

This file is also run as text in workers, after `peers.py`, where only Dask may be installed.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable
from typing import Any

import dask.config
from distributed import WorkerPlugin
from tornado.iostream import IOStream

if __name__ != "__main__":
    from jobqueue_core.security.peers import is_from_this_user, is_loopback

_WHY = b"This port answers only the account that started the Dask cluster.\n"
_REFUSAL = (
    b"HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain\r\nConnection: close\r\n"
    b"Content-Length: %d\r\n\r\n%s" % (len(_WHY), _WHY)
)
# All the seconds and bytes that a stranger's request may take.
_REQUEST_TIMEOUT, _REQUEST_BYTES = 5, 2**16


def guard(server: Any) -> None:
    """Any other address than loopback is the user's wish to share, and stays open."""
    serve = server.handle_stream

    def serve_or_refuse(stream: IOStream, address: Any) -> Awaitable[None] | None:
        is_shared = not is_loopback(stream.socket.getsockname()[0])  # It may have two addresses.
        if is_shared or is_from_this_user(stream.socket):
            serve(stream, address)
            return None
        return refuse(stream)

    if is_loopback(server.address):
        server.handle_stream = serve_or_refuse


async def refuse(stream: IOStream) -> None:
    with contextlib.closing(stream), contextlib.suppress(OSError, asyncio.TimeoutError):
        # To close with the request unread would reset the connection, and lose the answer.
        await asyncio.wait_for(stream.read_until(b"\r\n\r\n", _REQUEST_BYTES), _REQUEST_TIMEOUT)
        await stream.write(_REFUSAL)


class GuardedRoutes(WorkerPlugin):
    """Gives a worker's server, which started with no routes, first the guard and then those."""

    async def setup(self, worker: Any) -> None:
        try:
            from distributed.http.utils import get_handlers

            guard(worker.http_server)
            await worker.http_server.close_all_connections()  # They came in unchecked.
            # As the config would be without the variable that withheld them.
            config = dask.config.merge(*dask.config.defaults, dask.config.collect(env={}))
            modules = dask.config.get("distributed.worker.http.routes", config=config)
            routes = get_handlers(worker, modules, worker._http_prefix)
            worker.http_application.add_handlers(".*", routes)
        except Exception as error:  # A node may have another Dask than the cluster has.
            logging.getLogger("distributed.worker").warning("No HTTP routes: %r", error)
