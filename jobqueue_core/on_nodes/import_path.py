"""Keeps the workers' import path in step with that of this process."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from distributed import Scheduler

from jobqueue_core.dask_features import Feature
from jobqueue_core.on_nodes import users_code
from jobqueue_core.on_nodes.shipping import run_on_nodes

IMPORT_PATH = Feature(
    "workers do not get your sys.path, and quit over a task that they cannot load",
    {
        "distributed:Scheduler.register_worker_plugin": "Runs users_code.py in each worker.",
        "distributed:Scheduler.register_nanny_plugin": "And in each nanny.",
        "scheduler:stream_handlers.update-graph": "Patched, to send a changed path first.",
        "scheduler:handlers.broadcast": "The same.",
        "scheduler:handlers.scatter": "The same.",
        "scheduler:handlers.register_worker_plugin": "The same.",
        "scheduler:handlers.register_nanny_plugin": "The same.",
        "distributed.protocol.core:pickle.loads": "Patched in workers, where it loads each task.",
        "dask._task_spec:Task": "Takes the place of one that cannot be loaded.",
    },
)

_SOURCE = Path(users_code.__file__).read_text()
# The requests, other than a graph, by which a client's objects reach workers.
_CARRY_CODE = ("broadcast", "scatter", "register_worker_plugin", "register_nanny_plugin")
# Seconds for which a client's request waits for the workers. One of them may be frozen.
_TO_REACH_WORKERS = 5
# Dask puts a folder in here on the path for uploads, and each worker has one of its own.
_SCRATCH = "dask-scratch-space"


class ImportPath:
    """Sends `users_code` with the path, and again before any code that may need a newer one."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler: Any = scheduler
        self._seen: list[str] = []
        self._sent: list[str] = []
        self._one_at_a_time = asyncio.Lock()

    async def start(self) -> None:
        await self._send()
        streamed, called = self._scheduler.stream_handlers, self._scheduler.handlers
        streamed["update-graph"] = self._after_sending(streamed["update-graph"])
        for name in _CARRY_CODE:
            called[name] = self._after_sending(called[name])

    def _after_sending(self, handler: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
        @functools.wraps(handler)  # Dask reads its signature.
        async def send_first(*arguments: Any, **message: Any) -> Any:
            if _search_path() != self._seen:  # Every graph pays for this line, and for no more.
                await self._send()
            return await handler(*arguments, **message)

        return send_first

    async def _send(self) -> None:
        async with self._one_at_a_time:
            seen = _search_path()
            # An entry that was removed stays, since modules may have been imported from it.
            path = list(dict.fromkeys([*_for_workers(seen), *self._sent]))
            if path != self._sent:
                process = {
                    "path": path,
                    "python": users_code.this_python(),
                    "versions": users_code.these_versions(),
                }
                sending = asyncio.ensure_future(self._register(process))
                await asyncio.wait([sending], timeout=_TO_REACH_WORKERS)
            self._seen, self._sent = seen, path

    async def _register(self, process: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # A worker is leaving.
            await run_on_nodes(self._scheduler, "jobqueue-code", _SOURCE, users_process=process)


def _search_path() -> list[str]:
    """The working directory comes last unless it is on the path, so that it hides nothing."""
    try:
        return [*sys.path, os.getcwd()]
    except OSError:  # It has been removed.
        return list(sys.path)


def _for_workers(path: list[str]) -> list[str]:
    entries = []
    for entry in path:
        if isinstance(entry, str) and _SCRATCH not in entry:
            with contextlib.suppress(OSError):  # It is relative to a directory that was removed.
                entries.append(os.path.abspath(entry))
    return entries
