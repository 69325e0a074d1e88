"""Lets an owner load tasks from the user's modules, which change while it runs for days.

Dask's scheduler unpickles every task, and pickles it again for a worker.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import time
import types
from collections.abc import Callable

# Seconds by which the clock of a file system may be behind ours.
_LAG = 60


class UsersModules:
    """Those that are not installed in this Python."""

    def __init__(self, began: float, warn: Callable[[str], None]) -> None:
        self._read_at, self._warn = began, warn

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
                    self._warn(f"The cluster cannot load the module {name} again: {error!r}")
                now = vars(module)
                if changed := [n for n in before if _essence(before[n]) != _essence(now.get(n))]:
                    self._warn(
                        f"{name}.{changed[0]} has changed, but Dask knows a task by its function's "
                        "name. A call that a published dataset has already made gives its old "
                        "result, until you unpublish that dataset."
                    )
                vars(module).update(before)


def _essence(value: object) -> object:
    """Of a function or a class, what stays the same when it only moves to another line."""
    if isinstance(value, type):
        return {n: _essence(v) for n, v in vars(value).items() if isinstance(v, types.FunctionType)}
    if isinstance(value, types.FunctionType):
        return _essence(value.__code__)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, list(map(_essence, value.co_consts))
    return repr(value) if isinstance(value, int | float | str) else None


def _is_edited(module: object, since: float) -> bool:
    with contextlib.suppress(OSError, TypeError, KeyError):
        path = vars(module)["__file__"]
        is_installed = "-packages/" in path or path.startswith(os.path.dirname(os.__file__))
        return path.endswith(".py") and not is_installed and os.stat(path).st_ctime >= since - _LAG
    return False
