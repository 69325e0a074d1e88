"""Works around the faults of TLS connections that end abruptly. A cluster without TLS has none."""

from __future__ import annotations

import contextlib
import logging
import ssl
from pathlib import Path

from distributed import Scheduler
from tornado.iostream import StreamClosedError

from jobqueue_core import logs
from jobqueue_core.dask_features import TLS_FIX, Features
from jobqueue_core.on_nodes.shipping import run_on_nodes
from jobqueue_core.security import tls_errors

_HANG_UPS = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError, StreamClosedError)
_PATCH_AS_TEXT = Path(tls_errors.__file__).read_text()


async def protect_connections(
    scheduler: Scheduler, features: Features, cleanups: contextlib.ExitStack
) -> None:
    """Apply `tls_errors` here, and in each worker and nanny as it joins."""
    cleanups.enter_context(logs.filtered("distributed.comm.tcp", _is_not_a_hang_up))
    if not features.has(TLS_FIX):
        return
    tls_errors.clear_them_on_close()
    await run_on_nodes(scheduler, "jobqueue-tls", _PATCH_AS_TEXT)


def _is_not_a_hang_up(record: logging.LogRecord) -> bool:
    """A worker that ends may be halfway through a new connection, which is no fault of TLS."""
    if "TLS handshake failed" not in str(record.msg):
        return True
    return not any(isinstance(cause, _HANG_UPS) for cause in record.args or ())
