"""The private folder in which a detached cluster's callers, monitor and owner meet.

It is ``$XDG_STATE_HOME/jobqueue/detached/<name>/``. Each record is a JSON file that is written
whole or not at all. Releases share these files, so a key may be added but never change.
"""

from __future__ import annotations

import contextlib
import enum
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from jobqueue_core import errors
from jobqueue_core.errors import JobqueueError
from jobqueue_core.host.folder import (
    is_gone,
    make_private_folder,
    open_if_only_ours,
    patiently,
    state_home,
    write_private,
)

_LOG_LINES_SHOWN = 20


class Record(enum.Enum):
    """The files, in the order of a cluster's life."""

    OPTIONS = "options"
    """By the caller: each option as text, for later callers to compare."""
    ORDER = "order"
    """By the caller: see `order.py`. It may hold secrets, so it goes as soon as it can."""
    JOB = "job"
    """By the monitor, before it submits: ``pool_id``, then ``id``, ``state``, ``deadline``..."""
    NEXT = "next"
    """The same, for the job that is to take over from it."""
    OWNER = "owner"
    """By the owner, before it makes a ledger: its ``host`` and ``pid``. Any other must then end."""
    CONTACT = "contact"
    """By the owner, while it serves: ``address``, ``host``, key files, ``warnings``..."""
    SPARE = "spare"
    """By the caller: an empty record, which is renamed to make the next."""
    STOP = "stop"
    """By anyone: a request to end."""
    REST = "rest"
    """By a caller: a request to end, but keep the campaign."""
    LEFT = "left"
    """By an owner that has left its job, for the monitor to decide what follows: a ``message``."""
    ENDING = "ending"
    """By whoever knows first: a ``message``, and the ``error`` class if it never served."""
    ELSEWHERE = "elsewhere"
    """By a caller with ``submit_host``: that ``host``, and the ``python`` to use there."""

    # These outlast an owner.
    OWNERS = "owners"
    """By each owner: the host and pid of the latest, whose ledgers may still list jobs."""
    STORE = "store"
    """By the owner: the ``folder`` of its results."""
    STATUS = "status"
    """By the owner: what ``jobqueue status`` shows."""
    SAVED_ORDER = "saved-order"
    """By the owner, with the journal: the ``order`` and the ``options`` to resume it with."""
    SPENT = "spent"
    """By the monitor: what the campaign's ended scheduler_jobs have cost."""
    LIMIT = "limit"
    """By anyone: a new ``max_core_hours``, until an owner has taken it."""


OF_ONE_RUN = tuple(Record)[: tuple(Record).index(Record.OWNERS)]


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

    @property
    def journal(self) -> Path:
        return self.path / "campaign.journal"

    def create(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        make_private_folder(self.path, exist_ok=True)

    def read(self, record: Record) -> dict[str, Any] | None:
        """None if there is none, or it is damaged. Raises `OSError` if that cannot be told."""
        try:
            if record is Record.SAVED_ORDER:  # It has a pickle, and may have lain here for weeks.
                with open_if_only_ours(self._file(record)) as file:
                    return dict(json.load(file))
            return dict(json.loads(patiently(self._file(record).read_bytes)))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, RecursionError):
            return None

    def has(self, record: Record) -> bool:
        """Raises `OSError` if that cannot be told."""
        try:
            patiently(self._file(record).stat)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def lacks(self, record: Record) -> bool:
        """Only for certain. If the whole folder is missing, its file system may only be away."""
        return is_gone(self._file(record)) and os.path.isdir(self.path)

    def ask_to_stop(self) -> None:
        """It takes no room on the disk, which may be full."""
        try:
            self._file(Record.SPARE).rename(self._file(Record.STOP))
        except FileNotFoundError:
            self._file(Record.STOP).touch(0o600)

    def write(self, record: Record, content: Mapping[str, Any]) -> None:
        write_private(self._file(record), json.dumps(content).encode())

    def remove(self, *records: Record) -> None:
        for record in records:
            self._file(record).unlink(missing_ok=True)

    def record_ending(self, message: str, error: type[Exception] | None = JobqueueError) -> None:
        """The first account stands. An empty ``message`` means that the user ended it."""
        with contextlib.suppress(OSError):  # A full disk must not keep jobs from being cancelled.
            ending = {
                "message": message,
                "error": None if self.has(Record.CONTACT) or not error else error.__name__,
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

    def _file(self, record: Record) -> Path:
        return self.path / f"{record.value}.json"


def error_named(name: str, message: str) -> JobqueueError:
    """An error that another process met, of the same class if that is one of ours."""
    error: JobqueueError = getattr(errors, name, JobqueueError)(message)
    return error
