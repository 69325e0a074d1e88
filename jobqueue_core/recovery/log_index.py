"""Remembers where each job's log is, for as long as logs are kept. It is no part of the ledger.

``$XDG_STATE_HOME/jobqueue/logs/<pool id>.jsonl`` has a line for each submission: ``at`` (epoch
seconds), the ``stem`` of its logs, the ``ids`` of its elements in order, and any remote ``host``.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path

from jobqueue_core.host.folder import LOGS_KEPT, is_gone, state_home
from jobqueue_core.model import JobSpec


def note(job: JobSpec, job_ids: Sequence[str], host: str | None) -> None:
    path = state_home() / "logs" / f"{job.tag.rpartition('-')[0]}.jsonl"
    path.parent.mkdir(mode=0o700, exist_ok=True)
    line = json.dumps({"at": time.time(), "stem": job.log_stem, "ids": job_ids, "host": host})
    with path.open("a") as file:
        file.write(f"{line}\n")


def logs() -> dict[str, tuple[Path, str | None]]:
    """Path and host by job id, the newest last. An id that was reused names its latest job."""
    submissions = []
    for path in state_home().glob("logs/*.jsonl"):
        with contextlib.suppress(OSError, ValueError):  # A torn line is the last one.
            for line in path.read_text().splitlines():
                submissions.append(json.loads(line))
    found: dict[str, tuple[Path, str | None]] = {}
    for submission in sorted(submissions, key=lambda each: each["at"]):
        for index, job_id in enumerate(submission["ids"], 1):
            found.pop(job_id, None)
            found[job_id] = Path(f"{submission['stem']}-{index}.log"), submission["host"]
    return found


def prune() -> None:
    too_old = time.time() - LOGS_KEPT.total_seconds()
    for path in state_home().glob("logs/*.jsonl"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < too_old and is_gone(state_home() / "ledger" / path.stem):
                path.unlink()
