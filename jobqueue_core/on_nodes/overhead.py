"""Takes out of a worker the waits that are billed, and that nobody needs.

This is sent as text, and runs where only Dask may be installed. It only saves time, so a Dask that
lacks one of these names does without.
"""

import contextlib
import inspect
import threading
from typing import Any

from distributed import WorkerPlugin


class LessOverhead(WorkerPlugin):
    """Acts on the worker's whole process."""

    def teardown(self, worker: Any) -> None:
        """A worker that closes by itself waits 2 s for the thread that expects its nanny's word."""
        thread: Any
        for thread in threading.enumerate():
            if thread.name == "Nanny stop queue watch" and worker.status.name == "closing":
                with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
                    variables = inspect.getclosurevars(thread._target.func).nonlocals
                    variables["child_stop_q"].put({"op": "stop"})
