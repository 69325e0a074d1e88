"""Keeps the end of one TLS connection from breaking anything else.

With OpenSSL 3.4 or later, Python leaves a broken pipe in the thread's queue of errors, and then
raises it on whichever connection next has to wait: https://github.com/python/cpython/issues/148594.
And if a peer dies just before the handshake, Tornado raises a ``ValueError``. Dask takes that for a
bug, where it would try again after an ``OSError``.

This file is also run as text in workers and nannies, where only Dask may be installed.
"""

import functools
import ssl
from typing import Any

from tornado.iostream import IOStream, SSLIOStream, StreamClosedError

_LEAVES_ERRORS_QUEUED = ssl.OPENSSL_VERSION_INFO >= (3, 4)


@functools.cache
def patch_tornado() -> None:
    start_tls = IOStream.start_tls
    close_fd, context = SSLIOStream.close_fd, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    def close_and_clear(self: SSLIOStream) -> None:
        if _LEAVES_ERRORS_QUEUED:
            # Python has no call that only empties the queue, but does so for each new connection.
            context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True)
        if self.error:  # Its frames hold Dask's comm, whose finalizer holds this stream for good.
            self.error.__traceback__ = None
        close_fd(self)

    def start_tls_if_open(self: IOStream, *args: Any, **kwargs: Any) -> Any:
        if self.closed():
            raise StreamClosedError(self.error)
        return start_tls(self, *args, **kwargs)

    IOStream.start_tls = start_tls_if_open  # type: ignore[method-assign]
    SSLIOStream.close_fd = close_and_clear  # type: ignore[method-assign, assignment]


# A node may have another tornado than the cluster has.
if __name__ == "__main__" and hasattr(SSLIOStream, "close_fd"):
    patch_tornado()
