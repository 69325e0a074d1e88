"""Reads a job's log: for a message about the job, and for what ended its workers."""

from __future__ import annotations

import re
from dataclasses import dataclass

from jobqueue_core.batch.request import JobRequest

CANNOT_JOIN = "The workers cannot join, because they have"

_SHARED = "If the nodes cannot see that folder, set shared_temp_directory= to one that they can."
_HINTS = {
    r"Timed out (trying to connect|starting worker)|start timed out": (
        "The node cannot reach the Dask scheduler: check interface= and the firewall."
    ),
    r"not a valid network interface": "Set interface= to one that the nodes have.",
    r"Invalid value for '--tls": f"The job cannot read its keys. {_SHARED}",
    r"No module named '?(distributed|dask)|python[\w.]*: .*(not found|No such file)": (
        "Set python= to an interpreter that has Dask on the nodes, or load one in the prologue."
    ),
    r"(ModuleNotFound|Import)Error: ": (
        "The workers' Python cannot import what the log names. Install that, or set python=."
    ),
}
# Of the end of a log, a message shows at most this much.
_LINES_SHOWN, _CHARACTERS_SHOWN = 20, 4096
# Dask's workers then quit in good order, which pushes the cause out of the lines shown.
_UNLOADABLE = re.compile(r"Failed to deserialize\nTraceback.*\n(?: .*\n)*(.{1,300})")
_REFUSED = re.compile(rf"{CANNOT_JOIN} [^'\n]{{1,400}}")
# How batch schedulers say it: in a job's state, or at the end of its output.
_OUT_OF_MEMORY = re.compile(
    r"\b(?:OUT_OF_MEMORY|OutOfMemory|oom[-_]kill|TERM_MEMLIMIT|job killed: p?v?mem"
    r"|(?:[Ee]xceeded|over) (?:\w+ ){0,2}memory limit)\b"
)
_KILLED = re.compile(r"Worker process (\d+) was killed by signal 9\b")


@dataclass(frozen=True)
class Evidence:
    """What a job's logs say about the deaths of its workers."""

    out_of_memory: str = ""
    """The batch scheduler's words, if it ended the job for its memory."""
    killed: frozenset[int] = frozenset()
    """The ids of the worker processes that SIGKILL ended."""
    unloadable: bool = False
    """Whether a worker quit over a message that it could not load."""


def evidence_of(request: JobRequest, key: str, ending: str) -> Evidence:
    """``ending`` is how the job is known to have ended, if it has."""
    _, text = request.folder.tail_of(request.log_path(key)) or (None, "")
    return Evidence(
        out_of_memory=_out_of_memory(request, key, ending, text),
        killed=frozenset(map(int, _KILLED.findall(text))),
        unloadable=bool(_UNLOADABLE.search(text)),
    )


def with_log(message: str, request: JobRequest, key: str) -> str:
    log = request.log_path(key)
    found = request.folder.tail_of(log)
    if found is None:
        return f"{message}\nIt left no log at {log}. {_SHARED}"
    if not found[1]:
        return f"{message}\nIts log, {found[0]}, is empty."
    path, text = found
    tail = "\n".join(text[-_CHARACTERS_SHOWN:].split("\n")[-_LINES_SHOWN:])
    hints = [hint for pattern, hint in _HINTS.items() if re.search(pattern, tail)]
    if causes := _UNLOADABLE.findall(text):
        hints = [
            f"A worker could not load what it was sent ({causes[-1]}). Workers need your "
            "versions of Python and Dask, and the modules that your tasks use."
        ]
    if refusal := _REFUSED.search(text):
        hints = [refusal[0]]
    if words := _out_of_memory(request, key, message, text):
        hints = [f"The batch scheduler ended a job for its memory ({words}). Raise memory=."]
    indented = "\n".join(f"    {line}" for line in tail.splitlines())
    return "\n".join([message, *hints[:1], f"The end of {path}:", indented])


def _out_of_memory(request: JobRequest, key: str, ending: str, log: str) -> str:
    """Only from the end of its ``log``, since a task may have printed anything before."""
    _, output = request.folder.tail_of(request.log_path(key).with_suffix(".out")) or (None, "")
    lines = [ending, *log.splitlines()[-_LINES_SHOWN:], *output.splitlines()]
    said = _OUT_OF_MEMORY.search("\n".join(lines))
    return said[0] if said else ""
