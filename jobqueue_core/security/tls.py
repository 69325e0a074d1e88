"""Works around the faults of TLS connections that end abruptly. A cluster without TLS has none."""

from __future__ import annotations

import contextlib
import logging
import ssl
from pathlib import Path

from distributed import Scheduler
from tornado.iostream import StreamClosedError

from jobqueue_core import logs
from jobqueue_core.dask_features import Feature, Features
from jobqueue_core.on_nodes import run_on_nodes
from jobqueue_core.security import tls_errors
from jobqueue_core.security.keys import ENCRYPTED_PROTOCOLS

TLS_FIX = Feature(
    "the end of one TLS connection may break another, and hold its memory",
    {
        "tornado.iostream:SSLIOStream.close_fd": "Patched by tls_errors.py, under TLS only.",
        "tornado.iostream:IOStream.start_tls": "The same.",
        "distributed:Scheduler.register_worker_plugin": "Applies that patch in each worker.",
        "distributed:Scheduler.register_nanny_plugin": "And in each nanny.",
    },
)

_HANG_UPS = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError, StreamClosedError)
_PATCH_AS_TEXT = Path(tls_errors.__file__).read_text()


async def protect_connections(
    scheduler: Scheduler, features: Features, cleanups: contextlib.ExitStack
) -> None:
    """Apply `tls_errors` here, and in each worker and nanny as it joins."""
    if scheduler.address.partition("://")[0] in ENCRYPTED_PROTOCOLS:
        cleanups.enter_context(logs.filtered("distributed.comm.tcp", _is_not_a_hang_up))
        # Not taken off again: such a connection may outlast the cluster.
        logging.getLogger("tornado.application").addFilter(_is_not_a_late_hang_up)
        if protect_this_process(features):
            await run_on_nodes(scheduler, "jobqueue-tls", _PATCH_AS_TEXT)


def protect_this_process(features: Features) -> bool:
    """Returns whether this Dask allows that."""
    if is_possible := features.has(TLS_FIX):
        tls_errors.patch_tornado()
    return is_possible


def _is_not_a_hang_up(record: logging.LogRecord) -> bool:
    """A worker that ends may be halfway through a new connection, which is no fault of TLS."""
    if "TLS handshake failed" not in str(record.msg):
        return True
    return not any(isinstance(cause, _HANG_UPS) for cause in record.args or ())


def _is_not_a_late_hang_up(record: logging.LogRecord) -> bool:
    """Dask's own note of such a hang-up fails with a traceback, once it has stopped listening."""
    error = record.exc_info[1] if record.exc_info else None
    is_late = isinstance(error, ValueError) and "non-started TCPListener" in str(error)
    return not (error and is_late and isinstance(error.__context__, _HANG_UPS))
