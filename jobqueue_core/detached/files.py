"""The private folder in which a detached cluster's callers, monitor and owner meet.

It is ``$XDG_STATE_HOME/jobqueue/detached/<name>/``. Each record is a JSON file that is written
whole or not at all. Releases share these files, so a key may be added but never change.
"""

from __future__ import annotations

import contextlib
import enum
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, unquote

from jobqueue_core import errors
from jobqueue_core.errors import JobqueueError
from jobqueue_core.host.folder import make_private_folder, state_home, write_private

_LOG_LINES_SHOWN = 20


class Record(enum.Enum):
    """The files, in the order of a cluster's life."""

    OPTIONS = "options"
    """By the caller: each option as text, for later callers to compare."""
    ORDER = "order"
    """By the caller: see `order.py`. It may hold secrets, so it goes as soon as it can."""
    JOB = "job"
    """By the monitor, before it submits: ``pool_id``, then ``id``, ``state``, ``deadline``..."""
    OWNER = "owner"
    """By the owner, before it makes a ledger: its ``host`` and ``pid``."""
    CONTACT = "contact"
    """By the owner, while it serves: ``address``, ``host``, key files and ``warnings``."""
    STOP = "stop"
    """By anyone: a request to end."""
    ENDING = "ending"
    """By whoever knows first: a ``message``, and the ``error`` class if it never served."""
    ELSEWHERE = "elsewhere"
    """By a caller with ``submit_host``: that ``host``, and the ``python`` to use there."""


@dataclass(frozen=True)
class ClusterFiles:
    """The folder of one name. It outlasts the cluster, to tell the next caller how that ended."""

    path: Path

    @classmethod
    def of(cls, name: str) -> ClusterFiles:
        return cls(state_home() / "detached" / quote(name, safe="").replace(".", "%2E"))

    @classmethod
    def all(cls) -> list[ClusterFiles]:
        return [cls(path) for path in sorted(state_home().glob("detached/*"))]

    @property
    def name(self) -> str:
        return unquote(self.path.name)

    @property
    def log(self) -> Path:
        """The output of the background process."""
        return self.path / "log"

    def create(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            make_private_folder(self.path)

    def read(self, record: Record) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._file(record).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def has(self, record: Record) -> bool:
        return os.path.exists(self._file(record))

    def write(self, record: Record, content: Mapping[str, Any]) -> None:
        write_private(self._file(record), json.dumps(content).encode())

    def remove(self, *records: Record) -> None:
        for record in records:
            self._file(record).unlink(missing_ok=True)

    def record_ending(self, message: str, error: type[Exception] = JobqueueError) -> None:
        """The first account stands. An empty ``message`` means that the user ended it."""
        with contextlib.suppress(OSError):  # A full disk must not keep jobs from being cancelled.
            ending = {
                "message": message,
                "error": None if self.has(Record.CONTACT) else error.__name__,
                "at": f"{datetime.now():%Y-%m-%d %H:%M}",
            }
            try:
                if not self.has(Record.ENDING):
                    self.write(Record.ENDING, ending)
            finally:
                self.remove(Record.CONTACT, Record.ORDER)

    def end_of_log(self) -> str:
        with contextlib.suppress(OSError):
            if lines := self.log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]:
                return "\n    ".join([f"\nThe end of {self.log}:", *lines])
        return ""

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Callers take turns, so that only one of two that race starts the cluster."""
        with (self.path / "callers.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def process_lock(self) -> Iterator[IO[str] | None]:
        """The lock that the background process holds for life, or None if one holds it now.

        Unlike a process id, it can be checked from another login node. Use it while `locked`.
        """
        with (self.path / "process.lock").open("a+") as lock:
            taken = None
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                taken = lock
            yield taken

    def _file(self, record: Record) -> Path:
        return self.path / f"{record.value}.json"


def error_named(name: str, message: str) -> JobqueueError:
    """An error that another process met, of the same class if that is one of ours."""
    error: JobqueueError = getattr(errors, name, JobqueueError)(message)
    return error
