"""The file that a campaign is saved in: ``detached/<name>/campaign.journal``.

Format 1 is a line of JSON with ``format``, and the ``python``, ``dask`` and ``distributed`` that
wrote it. Then come the saves. Each is a line with a length and a SHA-256 of what follows: one line
of JSON, and the pickles whose ``sizes`` that gives. A save that is torn, and all after it, are
ignored. Saves are appended. To shed what is out of date, a new file is renamed over the old one.

In the JSON, a task is known by a number, and a pickle by its position. All keys are optional:

``tasks``      Pairs of a number and a pickle: a list of tasks, which are numbered from there on.
               Each is its key, Dask's ``Task`` or None for scattered data, priority and annotations
``results``    By task: the file, offset and size in the store, and Dask's size and type. Or null
``failed``     By task: the error's ``text``, and a ``pickle`` of it or our own ``class``. Or null
``detached``   By task: whether ``fire_and_forget`` still wants it
``needs``      By task: what its failed runs have shown. ``memory`` and ``share`` are in bytes, and
               ``walltime`` in seconds. ``alone`` is 1 for a worker and 2 for a job. Or null
``forgotten``  The tasks that are gone
``shuffles``   By barrier task: the sizes of its files, by name. Or null
``parts``      By name: a pickle, or null. ``besides.py`` lists them
``facts``      By name, of which the latest holds: ``store``, ``tally``, ``report``, its
               ``history``, ``path``, ``limit``, the pools' ``starting`` targets, how many
               tasks are ``numbered``, and the ``needs`` of whole groups of tasks, by name

No pickle holds a class of ours. Each result in the store has a keyed hash of its own.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from importlib_metadata import version

from jobqueue_core.errors import JobqueueError
from jobqueue_core.host.folder import open_if_only_ours

FORMAT = 1
_LONGEST_HEADER = 4096
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_FRAME = re.compile(rb"(\d{1,15}) ([0-9a-f]{64})\n")


@dataclass
class Save:
    """What has changed since the one before."""

    index: dict[str, Any] = field(default_factory=dict)
    pickles: list[bytes] = field(default_factory=list)

    def attach(self, pickled: bytes) -> int:
        self.pickles.append(pickled)
        return len(self.pickles) - 1


@dataclass
class Saved:
    """All saves, added up."""

    versions: dict[str, str]
    tasks: list[tuple[int, bytes]] = field(default_factory=list)
    results: dict[int, list[Any]] = field(default_factory=dict)
    failed: dict[int, dict[str, Any]] = field(default_factory=dict)
    detached: dict[int, bool] = field(default_factory=dict)
    needs: dict[int, dict[str, float]] = field(default_factory=dict)
    forgotten: set[int] = field(default_factory=set)
    shuffles: dict[int, dict[str, int]] = field(default_factory=dict)
    parts: dict[str, bytes] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    def add(self, save: Save) -> None:
        index, pickles = save.index, save.pickles
        self.tasks += [(int(first), pickles[at]) for first, at in index.get("tasks", ())]
        for error in filter(None, index.get("failed", {}).values()):
            error["pickle"] = pickles[error["pickle"]] if "pickle" in error else None
        for name in ("results", "failed", "detached", "needs", "shuffles"):
            _update(getattr(self, name), {int(n): v for n, v in index.get(name, {}).items()})
        parts = index.get("parts", {}).items()
        _update(self.parts, {name: None if at is None else pickles[at] for name, at in parts})
        self.forgotten.update(index.get("forgotten", ()))
        self.facts |= index.get("facts", {})


class Journal:
    """The writer's end. It keeps its file open, and so never writes into a later owner's."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: IO[bytes] | None = None
        self.size = 0

    def replace(self, save: Save) -> None:
        """With one that says all."""
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}.draft")
        file = open(draft, "wb", buffering=0, opener=lambda n, flags: os.open(n, flags, 0o600))  # noqa: SIM115
        try:
            header = json.dumps({"format": FORMAT, **these_versions()}).encode()
            size = _write(file, [header, b"\n", *_framed(save)])
            draft.replace(self._path)
        except OSError:
            file.close()
            draft.unlink(missing_ok=True)
            raise
        self.close()
        self._file, self.size = file, size

    def append(self, save: Save) -> None:
        """After an error, only `replace` may follow."""
        assert self._file
        self.size += _write(self._file, _framed(save))

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()


def read(path: Path) -> Saved:
    """Raises `OSError` if it cannot be read just now."""
    with open_if_only_ours(path) as file:
        try:
            header = dict(json.loads(file.readline(_LONGEST_HEADER)))
            if header["format"] != FORMAT:
                raise JobqueueError(
                    f"{path} has format {header['format']!r:.20}, and this release reads {FORMAT}. "
                    "Upgrade jobqueue-core."
                )
            saved = Saved({name: str(header[name]) for name in these_versions()})
            for save in _saves_in(file):
                saved.add(save)
            if "store" not in saved.facts:
                raise ValueError("it has no whole save")
        except _DAMAGE as error:
            raise JobqueueError(f"The saved campaign {path} is damaged: {error!r:.200}.") from error
    return saved


def these_versions() -> dict[str, str]:
    python = ".".join(map(str, sys.version_info[:2]))
    return {"python": python, "dask": version("dask"), "distributed": version("distributed")}


def _saves_in(file: IO[bytes]) -> Iterator[Save]:
    size = os.fstat(file.fileno()).st_size
    while (frame := _FRAME.fullmatch(file.readline(100))) and int(frame[1]) <= size:
        body = file.read(int(frame[1]))
        if hashlib.sha256(body).hexdigest().encode() != frame[2]:
            return
        start = body.index(b"\n") + 1
        save = Save(json.loads(body[:start]))
        for length in save.index.get("sizes", ()):
            save.pickles.append(body[start : start + length])
            start += length
        yield save


def _framed(save: Save) -> list[bytes]:
    index = save.index | {"sizes": list(map(len, save.pickles))}
    parts = [json.dumps(index, separators=(",", ":")).encode(), b"\n", *save.pickles]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return [f"{sum(map(len, parts))} {digest.hexdigest()}\n".encode(), *parts]


def _write(file: IO[bytes], parts: Sequence[bytes]) -> int:
    with open(file.fileno(), "wb", closefd=False) as buffered:
        buffered.writelines(parts)
    os.fsync(file.fileno())
    return sum(map(len, parts))


def _update(table: dict[Any, Any], changes: dict[Any, Any]) -> None:
    for key, value in changes.items():
        if value is None or value is False:
            table.pop(key, None)
        else:
            table[key] = value
