"""What is on disk and in the queue while a campaign has no owner."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from pathlib import Path

from jobqueue_core.costs import amend
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.errors import JobqueueError
from jobqueue_core.host.folder import is_gone, remove_tree
from jobqueue_core.recovery.ledger import Ledger
from jobqueue_core.recovery.orphans import OrphanCleanup

_STORE = re.compile(r"jobqueue-[0-9a-f]{8}-campaign")
_OWNERS_REMEMBERED = 20


def is_saved(files: ClusterFiles) -> bool:
    return not is_gone(files.journal)


def note_owner(files: ClusterFiles) -> None:
    """Before it makes a ledger, so that any later owner finds its jobs."""
    owners = (files.read(Record.OWNERS) or {}).get("owners", [])
    owners = [*owners, [socket.gethostname(), os.getpid()]][-_OWNERS_REMEMBERED:]
    files.write(Record.OWNERS, {"owners": owners})


def cancel_jobs_left(files: ClusterFiles) -> list[OrphanCleanup]:
    """Those of owners that have ended. Returns what the batch scheduler has not let us finish."""
    owners, unfinished = (files.read(Record.OWNERS) or {}).get("owners", []), []
    if last := files.read(Record.OWNER):  # One of release 0.1 is in no list.
        owners.append([last["host"], last["pid"]])
    for ledger in Ledger.all():
        with contextlib.suppress(JobqueueError):  # Its own watchdog may be removing it.
            facts = ledger.facts()
            is_ours = facts["name"] == files.name and [facts["host"], facts["pid"]] in owners
            if is_ours and ledger.owner() != "alive":
                cleanup = OrphanCleanup(ledger)
                unfinished += [] if cleanup.once(verify=True) else [cleanup]
    return unfinished


def discard(files: ClusterFiles) -> None:
    """The journal goes first, so that what is left of an interrupted call is never resumed."""
    files.journal.unlink(missing_ok=True)
    files.remove(Record.SAVED_ORDER, Record.SPENT, Record.LIMIT)
    for draft in files.path.glob(f".{files.journal.name}.*"):
        draft.unlink(missing_ok=True)
    if (folder := _store_of(files)) is None or remove_tree(folder):
        files.remove(Record.STORE)
    status = files.read(Record.STATUS) or {}
    if status.get("rests"):
        amend(status["report"], state="closed", reason="")


def size_on_disk(files: ClusterFiles) -> int:
    folder, size = _store_of(files), 0
    for path in [files.journal, *(folder.glob("*") if folder else ())]:
        with contextlib.suppress(OSError):
            size += path.stat().st_size
    return size


def _store_of(files: ClusterFiles) -> Path | None:
    """A damaged record must not have some other folder deleted."""
    folder = Path(str((files.read(Record.STORE) or {}).get("folder", "")))
    return folder if _STORE.fullmatch(folder.name) else None
