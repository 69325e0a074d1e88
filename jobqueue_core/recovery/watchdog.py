"""A process that outlives the cluster's owner, and then cancels its jobs.

It is a shell that reads a pipe. However the owner dies, the pipe closes, and the shell becomes
a Python that cancels what the ledger lists. Until then it costs next to no memory.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys

from jobqueue_core.recovery.ledger import Ledger

# The outer shell exits at once, so that the watchdog is nobody's child to reap. If the owner is
# itself a batch job or a systemd session, its end signals every process in it, this one too.
_SHELL = """trap '' HUP INT TERM; exec 3<&0; (read -r word || exec "$@") <&3 3<&- &"""
# It must find the plugins wherever the owner found them. PYTHONPATH would be passed on to the
# scheduler's commands, and break those that run on a Python of their own.
_CLEAN_UP = (
    "import os, sys; sys.path[:] = sys.argv.pop().split(os.pathsep); "
    "import jobqueue_core.batch.sweep as sweep; sweep.after_owner(sys.argv[1])"
)

_watching: set[Watchdog] = set()


class Watchdog:
    """The owner's end of the pipe."""

    def __init__(self, ledger: Ledger) -> None:
        reader, self._writer = os.pipe()
        _watching.add(self)
        try:
            path = os.pathsep.join(map(os.path.abspath, sys.path))
            python = [sys.executable, "-c", _CLEAN_UP, str(ledger.path), path]
            with (ledger.path / "watchdog.log").open("ab") as log:
                subprocess.run(
                    ["/bin/sh", "-c", _SHELL, "sh", *python],
                    stdin=reader,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    start_new_session=True,
                    check=True,
                )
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
