"""Gives a worker the user's import path, and has it fail a task that it cannot load.

This file is run as text in workers and nannies, where only Dask may be installed, in any version.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import socket
import sys
import types
from typing import Any

SAME_ENVIRONMENT = "Set python= to an environment with the same versions as your program has."
# A pickle starts with the module of its object. Other things than tasks reach a worker that way.
_TASK, _HEAD_BYTES = b"dask._task_spec", 64
# By this call cloudpickle rebuilds a function from its bytecode.
_BYTECODE = b"_make_function"


def this_python() -> tuple[str, str]:
    """Equal in two processes that can use each other's packages."""
    return os.path.realpath(sys.prefix), sys.version


def these_versions() -> dict[str, str]:
    python = ".".join(map(str, sys.version_info[:2]))
    found = {name: importlib.import_module(name).__version__ for name in ("dask", "distributed")}
    return {"Python": python, **found}


def differences(workers: dict[str, str], users: dict[str, str]) -> str:
    """Such as "Python 3.12 (yours is 3.11)", or nothing."""
    return ", ".join(
        f"{name} {version} (yours is {users[name]})"
        for name, version in workers.items()
        if version and version != users[name]
    )


def merged(own: list[str], users: list[str]) -> list[str]:
    """The user's entries in their order, so that each name means the same module as for them.

    Those that only the worker has, such as its folder of uploads, stay on their side of the
    standard library.
    """
    library = os.path.dirname(os.__file__)
    split = own.index(library) if library in own else 0
    before = [entry for entry in own[:split] if os.path.abspath(entry) not in users]
    return list(dict.fromkeys([*before, *users, *own[split:]]))


def follow(path: list[str], python: tuple[str, str], versions: dict[str, str]) -> None:
    """The arguments describe the user's process."""
    has_path = python == this_python()
    if has_path:
        sys.path[:] = merged(sys.path, path)
        importlib.invalidate_caches()
    with contextlib.suppress(ImportError, AttributeError):  # That Dask then does without.
        _fail_unloadable_tasks(versions, has_path)


def _fail_unloadable_tasks(versions: dict[str, str], has_path: bool) -> None:
    """Dask would close the worker, and so end its job, without a word on which task it was."""
    core: Any = importlib.import_module("distributed.protocol.core")
    stock = importlib.import_module("distributed.protocol.pickle")
    new_task = importlib.import_module("dask._task_spec").Task
    different = differences(these_versions(), versions)
    other_bytecode = these_versions()["Python"] != versions["Python"]

    def loads(data: bytes, **keywords: Any) -> Any:
        try:
            if other_bytecode and _BYTECODE in data:  # It would crash, or compute anything.
                raise RuntimeError("a function in it was compiled by another Python")
            return stock.loads(data, **keywords)
        except Exception as error:
            if _TASK not in data[:_HEAD_BYTES]:
                raise
            return new_task(None, _raise, _explained(error, different, has_path), error)

    core.pickle = types.SimpleNamespace(**{**vars(stock), "loads": loads})


def _raise(error: Exception, cause: Exception) -> None:
    raise error from cause


def _explained(error: Exception, different: str, has_path: bool) -> Exception:
    node, kind = socket.gethostname(), type(error).__name__
    sentences = [f"A worker on {node} cannot load this task: {kind}: {error}."]
    if different:
        sentences.append(f"The worker has {different}. {SAME_ENVIRONMENT}")
    if not isinstance(error, ModuleNotFoundError):
        if not different:
            sentences.append("If you have changed a module, call client.restart().")
        return RuntimeError(" ".join(sentences))
    sentences[0] = f"{error} on the node {node}."
    if has_path:
        sentences.append("Put the module in a folder on your sys.path that the nodes can see,")
    else:
        sentences.append(
            f"The worker's Python, {sys.executable}, is not yours, so it lacks your sys.path."
            " Install the module there, add its folder to PYTHONPATH in job_script_prologue=,"
        )
    sentences.append("or send it with client.upload_file().")
    return ModuleNotFoundError(" ".join(sentences), name=error.name)


if __name__ == "__main__":
    follow(**globals()["users_process"])
