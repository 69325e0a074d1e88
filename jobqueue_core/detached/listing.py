"""What the command line shows of detached clusters, beside the jobs in their ledgers."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dask.utils import format_bytes

from jobqueue_core.detached.campaign import remains
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.on_this_host import OnThisHost
from jobqueue_core.detached.places import place_of
from jobqueue_core.errors import JobqueueError, suggest

_JOBS = {Record.JOB: "the scheduler_job", Record.NEXT: "the next scheduler_job"}


def scheduler_jobs() -> Iterator[dict[str, Any]]:
    """As their monitors last saw them. One that waits has no ledger yet."""
    for files, (record, what) in itertools.product(ClusterFiles.all(), _JOBS.items()):
        job = files.read(record) or {}
        if "id" in job and not files.has(Record.ENDING):
            reason = ": ".join(filter(None, [what, job.get("reason")]))
            yield {
                "cluster": files.name,
                "scheduler": job["scheduler"],
                "host": (files.read(Record.OWNER) or {}).get("host"),
                "job": job["id"],
                "state": job["state"],
                "reason": reason,
            }


def resting_campaigns() -> Iterator[dict[str, Any]]:
    for files in filter(remains.is_saved, ClusterFiles.all()):
        status = OnThisHost(files.name).status()
        if status and status["state"] == "resting":
            size = remains.size_on_disk(files)
            yield {
                "cluster": files.name,
                "scheduler": (files.read(Record.OPTIONS) or {}).get("scheduler", "").strip("'"),
                "owner": "resting",
                "reason": f"{format_bytes(size)} on disk. {status['reason']}".splitlines()[0],
                "bytes": size,
            }


def status_of(name: str) -> dict[str, Any]:
    if status := place_of(name).status():
        return status
    hint = suggest(name, (files.name for files in ClusterFiles.all()))
    raise JobqueueError(f"There is no detached cluster named {name!r}.{hint} See `jobqueue ps`.")


def cluster_logs() -> dict[str, Path | str]:
    """By each cluster's name: its log, or the id of the latest job that it has run in."""
    return {
        files.name: (files.read(Record.STATUS) or {}).get("in_job") or files.log
        for files in ClusterFiles.all()
        if files.has(Record.OPTIONS)
    }


def tidy_up() -> None:
    for files in ClusterFiles.all():
        with contextlib.suppress(OSError):
            OnThisHost(files.name).discard_if_dead()
