"""Keeps a nanny and its worker alive through a SIGTERM that only starts a grace time.

A scheduler may send that to every process that its launcher started, just as when it ends the job.
The launcher then sets the variable below to a shell command, which succeeds if the job goes on.
Each node's script runs that at the signal, and kills its workers if it fails.

This is sent as text, and runs where only Dask may be installed.
"""

import os
import signal
from typing import Any

from distributed import WorkerPlugin

_ASKED = "JOBQUEUE_OUTLAST_SIGTERM"


class GraceTime(WorkerPlugin):
    """A worker catches the signal. If it ignored it, so would every program that a task starts."""

    def __init__(self) -> None:
        self._running: set[Any] = set()
        self._signalled: set[Any] = set()

    def setup(self, worker: Any) -> None:
        if os.environ.pop(_ASKED, None):
            signal.signal(signal.SIGTERM, lambda *_: self._signalled.update(self._running))
            signal.siginterrupt(signal.SIGTERM, False)
            os.register_at_fork(after_in_child=_obey_sigterm)

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if finish in ("executing", "long-running"):
            self._running.add(key)
            return
        self._running.discard(key)
        if finish == "error" and key in self._signalled:
            # The signal may have ended a program of the task's. Dying has the task run again.
            _obey_sigterm()
            signal.raise_signal(signal.SIGTERM)


def _obey_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


if os.environ.get(_ASKED):
    # In place of the handler of `dask worker`. A fork server and a new worker inherit this.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
