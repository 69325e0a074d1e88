"""Lets an owner load tasks from the user's modules, which change while it runs for days.

Dask's scheduler unpickles every task, and pickles it again for a worker.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import sys
import time

logger = logging.getLogger("jobqueue")

# Seconds by which the clock of a file system may be behind ours.
_LAG = 60


class UsersModules:
    """Those that are not installed in this Python."""

    def __init__(self) -> None:
        self._read_at = time.time()

    def add_import_path(self, python: str, entries: list[str]) -> None:
        """Of a process that attaches. The workers then get them from here."""
        if python == sys.executable:
            sys.path[:0] = [entry for entry in entries if entry not in sys.path]
        self.add_new_names()

    def add_new_names(self) -> None:
        """Old names keep their objects, or the tasks that wait could not be pickled by name."""
        importlib.invalidate_caches()
        since, self._read_at = self._read_at, time.time()
        for name, module in list(sys.modules.items()):
            if not name.startswith(("jobqueue_", "__")) and _is_edited(module, since):
                before = dict(vars(module))
                try:
                    importlib.reload(module)
                except (Exception, SystemExit) as error:
                    logger.warning("Cannot load the module %s again: %r", name, error)
                vars(module).update(before)


def _is_edited(module: object, since: float) -> bool:
    with contextlib.suppress(OSError, TypeError, KeyError):
        path = vars(module)["__file__"]
        is_installed = "-packages/" in path or path.startswith(os.path.dirname(os.__file__))
        return path.endswith(".py") and not is_installed and os.stat(path).st_ctime >= since - _LAG
    return False
