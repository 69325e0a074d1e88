"""The record of what a cluster has submitted, from which its jobs are found if it dies.

Format 1 is a folder for each pool, ``$XDG_STATE_HOME/jobqueue/ledger/<pool id>/``:

``cluster.json``
    ``format``, ``scheduler``, ``name``, ``host``, ``pid``, ``pid_namespace``, ``created`` (epoch
    seconds), the Dask scheduler's ``address``, and the ``options`` that are needed to clean up.
    It may also say where the Dask scheduler is ``listening``, if workers call another address.
``<tag>.<size>.job``
    One for each submission, written before it is made and removed when its jobs have ended.
    It holds ``{"ids": [...]}`` once the ids are known. The name alone suffices to search for
    the jobs, so a torn file loses nothing.
``plugins.pickle``
    Only if plugin objects were passed in.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import re
import shutil
import socket
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import cloudpickle
import psutil

from jobqueue_core.batch.request import JobRequest, request_for
from jobqueue_core.errors import JobqueueError, may_pass
from jobqueue_core.host.folder import make_private_folder, patiently, state_home, write_private
from jobqueue_core.options.settings import Schema
from jobqueue_core.options.sources import layer
from jobqueue_core.plugins.chain import Plugins

FORMAT = 1
# Seconds by which the clock may have been set since the ledger was written.
_CLOCK_SLACK = 60
_FACTS: dict[str, type] = {
    **dict.fromkeys(("scheduler", "name", "host", "pid_namespace", "address"), str),
    "pid": int,
    "created": float,
    "options": dict,
}


@dataclass(frozen=True)
class Entry:
    """One submission whose jobs may still exist."""

    tag: str
    size: int
    ids: tuple[str, ...]
    """Empty if the submit command never gave any."""


@dataclass(frozen=True)
class Ledger:
    """The folder of one pool. It may belong to another process, or to a dead one."""

    path: Path

    @classmethod
    def of(cls, pool_id: str) -> Ledger:
        return cls(state_home() / "ledger" / pool_id)

    @classmethod
    def all(cls) -> list[Ledger]:
        """This user's, oldest first."""
        found = []
        for path in state_home().glob("ledger/*/cluster.json"):
            with contextlib.suppress(OSError):  # Its cluster may be closing.
                found.append((patiently(path.stat).st_mtime, path.parent))
        return [cls(path) for _, path in sorted(found)]

    def owner(self) -> Literal["alive", "dead", "elsewhere"]:
        """``elsewhere`` if it cannot be seen from here: on another host, or in a container."""
        facts = self.facts()
        if facts["host"] != socket.gethostname():
            return "elsewhere"
        if psutil.boot_time() > facts["created"] + _CLOCK_SLACK:
            return "dead"
        if facts["pid_namespace"] != _pid_namespace():
            return "elsewhere"
        try:
            process = psutil.Process(facts["pid"])
            reused = process.create_time() > facts["created"] + _CLOCK_SLACK
            return "dead" if reused or process.status() == psutil.STATUS_ZOMBIE else "alive"
        except (psutil.NoSuchProcess, ValueError, OverflowError):
            return "dead"
        except (psutil.Error, OSError):
            return "elsewhere"

    def create(
        self, request: JobRequest, name: str, address: str = "", listening: str = ""
    ) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        make_private_folder(self.path)
        facts = {
            "format": FORMAT,
            "scheduler": request.plugins.name,
            "name": name,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "pid_namespace": _pid_namespace(),
            "address": address,
            "listening": listening,
            "created": time.time(),
            "options": _options_to_keep(request),
        }
        write_private(self.path / "cluster.json", json.dumps(facts, default=_as_text).encode())
        if passed_in := [p.plugin for p in request.plugins.providers if p.name is None]:
            try:
                pickled = cloudpickle.dumps(passed_in)
            except Exception as error:
                warnings.warn(
                    f"plugins= cannot be pickled ({error}). If this process dies, its jobs are "
                    "cancelled without those plugins.",
                    stacklevel=2,
                )
            else:
                write_private(self.path / "plugins.pickle", pickled)

    def facts(self) -> dict[str, Any]:
        try:
            facts: dict[str, Any] = json.loads(patiently((self.path / "cluster.json").read_bytes))
            version = facts["format"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise JobqueueError(f"The ledger {self.path} cannot be read: {error}") from error
        if version != FORMAT:
            raise JobqueueError(
                f"The ledger {self.path} has format {version}. Upgrade jobqueue-core."
            )
        if damaged := [key for key, kind in _FACTS.items() if not isinstance(facts.get(key), kind)]:
            raise JobqueueError(f"The ledger {self.path} cannot be read: it lacks {damaged[0]!r}.")
        return facts

    def request(self) -> JobRequest:
        """Enough of the pool's request to find and cancel its jobs."""
        facts = self.facts()
        passed_in = []
        try:
            passed_in = pickle.loads((self.path / "plugins.pickle").read_bytes())
        except Exception as error:  # Otherwise the named plugin alone is better than nothing.
            if may_pass(error):
                raise JobqueueError(f"The ledger {self.path} cannot be read: {error}") from error
        plugins = Plugins(facts["scheduler"], passed_in)
        # Where none is written down it is this one, whatever $SCRATCH says today.
        parked = facts["options"].get("park_directory") or str(state_home() / "parked")
        options = facts["options"] | {"park_directory": parked}
        settings = plugins.schema().resolve([layer(options, str(self.path))], {})
        return request_for(self.path.name, plugins, settings)

    def write(self, tag: str, size: int, ids: Sequence[str] = ()) -> None:
        write_private(self.path / f"{tag}.{size}.job", json.dumps({"ids": list(ids)}).encode())

    def forget(self, tag: str, size: int) -> None:
        with contextlib.suppress(OSError):
            (self.path / f"{tag}.{size}.job").unlink()

    def entries(self) -> list[Entry]:
        """Raises if they cannot all be read, since jobs that are not listed would be left."""
        try:
            names = sorted(os.listdir(self.path))
            matches = (re.fullmatch(r"([\w-]+)\.(\d+)\.job", name) for name in names)
            return [Entry(m[1], int(m[2]), _ids_in(self.path / m[0])) for m in matches if m]
        except OSError as error:
            if isinstance(error, FileNotFoundError) and os.path.isdir(self.path.parent):
                return []
            raise JobqueueError(f"The ledger {self.path} cannot be read: {error}") from error

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def _ids_in(path: Path) -> tuple[str, ...]:
    try:
        return tuple(map(str, json.loads(path.read_bytes())["ids"]))
    except (FileNotFoundError, IsADirectoryError, ValueError, LookupError, TypeError):
        return ()


def _options_to_keep(request: JobRequest) -> dict[str, Any]:
    settings, job = request.settings, request.job()
    asked, in_core = dataclasses.asdict(settings.job), Schema().fields
    return {
        # As the plugins adjusted them, which is how they reached the batch scheduler.
        **{name: getattr(job, name, value) for name, value in asked.items()},
        **dataclasses.asdict(settings.commands),
        "park_directory": request.park_folder.parent,
        **{name: value for name, value in vars(job.options).items() if name not in in_core},
        "job_name": job.name,
        "shared_temp_directory": request.folder.path.parent,
    }


def _pid_namespace() -> str:
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def _as_text(value: object) -> str:
    return f"{value.total_seconds():f}s" if isinstance(value, timedelta) else str(value)
