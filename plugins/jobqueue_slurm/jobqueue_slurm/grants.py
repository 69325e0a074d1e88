"""When a job ran and what it held, as squeue and sacct both print it."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import datetime, timezone

from jobqueue_core import Status

IN_SECONDS = {"SLURM_TIME_FORMAT": "%s"}
"""Makes times the same in every zone and locale."""


def moment(text: str) -> datetime | None:
    """Slurm has several words for no time, such as N/A and Unknown."""
    return (
        datetime.fromtimestamp(int(text), timezone.utc) if re.fullmatch(r"\d{9,10}", text) else None
    )


def with_grant(status: Status, start: str, end: str, resources: str) -> Status:
    """For a job that has had nodes. ``resources`` is like ``cpu=64,mem=1G,gres/gpu=2``."""
    if not (started_at := moment(start)):
        return status
    counts = {name: int(n) for name, n in re.findall(r"([^,=]+)=(\d+)(?=,|$)", resources, re.A)}
    # GPUs are listed only where the site accounts for them: in all, by type, or both.
    by_type = sum(n for name, n in counts.items() if name.startswith("gres/gpu:"))
    return replace(
        status,
        started_at=started_at,
        ended_at=moment(end),
        cores=counts.get("cpu") or None,
        gpus=counts.get("gres/gpu") or by_type or None,
    )
