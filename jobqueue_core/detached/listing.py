"""What ``jobqueue ps`` shows of detached clusters, beside the jobs in their ledgers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jobqueue_core.detached.files import ClusterFiles, Record


def scheduler_jobs() -> Iterator[dict[str, Any]]:
    """As their monitors last saw them. One that waits has no ledger yet."""
    for files in ClusterFiles.all():
        job = files.read(Record.JOB) or {}
        if "id" in job and not files.has(Record.ENDING):
            reason = ": ".join(filter(None, ["the scheduler_job", job.get("reason")]))
            yield {
                "cluster": files.name,
                "scheduler": job["scheduler"],
                "host": (files.read(Record.OWNER) or {}).get("host"),
                "job": job["id"],
                "state": job["state"],
                "reason": reason,
            }
