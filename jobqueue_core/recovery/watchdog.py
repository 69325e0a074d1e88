"""A process that outlives the cluster's owner, and then cancels its jobs.

It is a shell that reads a pipe. However the owner dies, the pipe closes, and the shell becomes
a Python that cancels what the ledger lists. Until then it costs next to no memory.
"""

from __future__ import annotations

import contextlib
import os

from jobqueue_core.host import background
from jobqueue_core.recovery.ledger import Ledger

_watching: set[Watchdog] = set()


class Watchdog:
    """The owner's end of the pipe."""

    def __init__(self, ledger: Ledger) -> None:
        reader, self._writer = os.pipe()
        _watching.add(self)
        try:
            log = ledger.path / "watchdog.log"
            background.start("watchdog", ledger.path, log, reader, on_standby=True)
        except BaseException:
            self.release()
            raise
        finally:
            os.close(reader)

    def stand_down(self) -> None:
        """Nothing is left to cancel."""
        if self in _watching:
            with contextlib.suppress(OSError):
                os.write(self._writer, b"done\n")
            self.release()

    def release(self) -> None:
        """Let it cancel what the ledger still lists."""
        if self in _watching:
            _watching.discard(self)
            os.close(self._writer)


def _let_go_in_child() -> None:
    # A forked child's copy of the pipe would keep it open after the owner's death.
    for watchdog in list(_watching):
        watchdog.release()


os.register_at_fork(after_in_child=_let_go_in_child)
