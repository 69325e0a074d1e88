"""Runs a module of ours in every worker and nanny, present and future.

It travels as text, since a node may lack jobqueue, or have a Python that cannot read our bytecode.
The bytecode goes with it, because compiling would take a quarter of each worker's start.
"""

from __future__ import annotations

import asyncio
import marshal
import pickle
from importlib.util import MAGIC_NUMBER
from typing import Any

from distributed import NannyPlugin, Scheduler, WorkerPlugin

_RUN = """exec(
    __import__("marshal").loads(_bytecode)
    if __import__("importlib.util").util.MAGIC_NUMBER == _magic
    else _source,
    globals(),
)"""


async def run_on_nodes(scheduler: Scheduler, name: str, source: str, **variables: Any) -> None:
    """Run it as ``__main__``, with these globals. It replaces what was sent under this name."""
    registrations = []
    for plugin, register in (
        (WorkerPlugin(), scheduler.register_worker_plugin),
        (NannyPlugin(), scheduler.register_nanny_plugin),
    ):
        vars(plugin)["source"] = _RunsOnArrival(source, variables, "None")
        registrations.append(register(None, pickle.dumps(plugin), name, idempotent=False))
    await asyncio.gather(*registrations)


async def add_worker_plugin(scheduler: Scheduler, name: str, source: str, its_class: str) -> None:
    """For a module that needs the worker itself, and so defines a `WorkerPlugin`."""
    await scheduler.register_worker_plugin(None, _plugin(source, its_class), name, idempotent=False)


async def add_nanny_plugin(scheduler: Scheduler, name: str, source: str, its_class: str) -> None:
    await scheduler.register_nanny_plugin(None, _plugin(source, its_class), name, idempotent=False)


def _plugin(source: str, its_class: str) -> bytes:
    return pickle.dumps(_RunsOnArrival(source, {}, f"{its_class}()"))


class _RunsOnArrival:
    """Source text that is run when it is unpickled, and then gives the value of an expression."""

    def __init__(self, source: str, variables: dict[str, Any], expression: str) -> None:
        bytecode = marshal.dumps(compile(source, "<string>", "exec", dont_inherit=True))
        self._variables = {"__name__": "__main__", **variables}
        self._variables |= {"_source": source, "_bytecode": bytecode, "_magic": MAGIC_NUMBER}
        self._expression = expression

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (f"{_RUN} or {self._expression}", self._variables)
