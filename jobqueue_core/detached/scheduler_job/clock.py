"""When an owner must begin to leave its scheduler_job, and what that job has cost."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jobqueue_core.costs import PoolReport, SchedulerJob

# Each comes before the next by a fraction of the walltime, or by some seconds if that is less: the
# warning, and before the end of the job the close. With the default limits, that takes a minute.
_WARNING, _TO_CLOSE = (1 / 3, 3600), (1 / 8, 60)
_TO_PARK = 0.03, 240
# Tasks that take longer than this fraction are not waited for.
_LONGEST_DRAIN = 0.4
_SAFETY_FACTOR = 1.25


class Leaving(NamedTuple):
    """The moments of an owner's end, in order."""

    warn: float
    drain: float
    finish: float
    """Running tasks are given up."""
    leave: float
    """Results are given up, and the cluster closes."""


def deadline_of(job: Mapping[str, Any], began: float) -> float:
    """By the node's clock."""
    return float(
        job.get("deadline") or job.get("started_at", began) + (job.get("walltime") or math.inf)
    )


def leaving(walltime: float, deadline: float, longest_task: float, parking: float) -> Leaving:
    if math.isinf(deadline):
        return Leaving(*[math.inf] * 4)

    def part(share: tuple[float, float]) -> float:
        return min(share[0] * walltime, share[1])

    leave = deadline - part(_TO_CLOSE)
    finish = leave - min(max(part(_TO_PARK), parking), _LONGEST_DRAIN * walltime / 2)
    drain = finish - min(_SAFETY_FACTOR * longest_task, _LONGEST_DRAIN * walltime)
    return Leaving(min(deadline - part(_WARNING), drain), drain, finish, leave)


def for_the_bill(
    job: Mapping[str, Any],
    spent: Mapping[str, Any],
    granted: tuple[int, int],
    began: float,
    now: float,
) -> SchedulerJob:
    cores, gpus = map(max, granted, job.get("asked", (1, 0)))
    cores, others = job.get("cores") or cores, PoolReport(**spent)
    if next_since := job.get("next_started_at"):  # It waits for this one to leave.
        hours = others.core_hours + cores * max(0, now - next_since) / 3600
        others = dataclasses.replace(others, core_hours=hours)
    return SchedulerJob(
        started_at=job.get("held_from") or job.get("started_at", began),
        cores=cores,
        gpus=job.get("gpus") or gpus,
        queue_seconds=job.get("queue_seconds", 0),
        others=others,
    )
