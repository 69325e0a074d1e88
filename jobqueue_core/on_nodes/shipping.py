"""Runs a module of ours in every worker and nanny, present and future.

It travels as text, since a node may lack jobqueue, or have a Python that cannot read our bytecode.
"""

from __future__ import annotations

import asyncio
import pickle
from typing import Any

from distributed import NannyPlugin, Scheduler, WorkerPlugin


async def run_on_nodes(scheduler: Scheduler, name: str, source: str, **variables: Any) -> None:
    """Run it as ``__main__``, with these globals. It replaces what was sent under this name."""
    registrations = []
    for plugin, register in (
        (WorkerPlugin(), scheduler.register_worker_plugin),
        (NannyPlugin(), scheduler.register_nanny_plugin),
    ):
        vars(plugin)["source"] = _RunsOnArrival(exec, source, variables)
        registrations.append(register(None, pickle.dumps(plugin), name, idempotent=False))
    await asyncio.gather(*registrations)


async def add_worker_plugin(scheduler: Scheduler, name: str, source: str, its_class: str) -> None:
    """For a module that needs the worker itself, and so defines a `WorkerPlugin`."""
    await scheduler.register_worker_plugin(None, _plugin(source, its_class), name, idempotent=False)


async def add_nanny_plugin(scheduler: Scheduler, name: str, source: str, its_class: str) -> None:
    await scheduler.register_nanny_plugin(None, _plugin(source, its_class), name, idempotent=False)


def _plugin(source: str, its_class: str) -> bytes:
    code = f"exec(source, globals()) or {its_class}()"
    return pickle.dumps(_RunsOnArrival(eval, code, {"source": source}))


class _RunsOnArrival:
    """Source text that is run when it is unpickled."""

    def __init__(self, run: Any, source: str, variables: dict[str, Any]) -> None:
        self._run, self._source, self._variables = run, source, variables

    def __reduce__(self) -> tuple[Any, ...]:
        return self._run, (self._source, {"__name__": "__main__", **self._variables})
