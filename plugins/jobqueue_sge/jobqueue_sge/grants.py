"""When a job ran and what it held, from what qstat and qacct both show."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from jobqueue_core import Command, Dialogue, Status
from jobqueue_sge import site

IN_UTC = {"TZ": "UTC0"}
"""The commands print local times, and name no zone."""

# They print these in every locale, so strptime, which follows ours, cannot read them.
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_CLOCK = r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)(?:\.\d+)?"
_DATES = (
    rf"(?P<year>\d{{4}})-(?P<month>\d\d)-(?P<day>\d\d)[T ]{_CLOCK}",
    rf"\w{{3}} (?P<month>{'|'.join(_MONTHS)}) +(?P<day>\d\d?) {_CLOCK} (?P<year>\d{{4}})",
    rf"(?P<month>\d\d)/(?P<day>\d\d)/(?P<year>\d{{4}}) {_CLOCK}",  # Univa's qacct.
)


@dataclass(frozen=True)
class Run:
    """One run of a job, in Grid Engine's own words."""

    start: str
    end: str
    slots: str
    queue: str
    """Such as ``all.q@node1``."""
    requests: str
    """Such as ``exclusive=true,gpu=2``."""


def with_grants(
    statuses: Mapping[str, Status], runs: Mapping[str, Run], gpu_resource: str
) -> Dialogue[dict[str, Status]]:
    """The site is asked more only about jobs that hold a whole host or GPUs."""
    runs = {i: run for i, run in runs.items() if moment(run.start) and run.slots.isdecimal()}
    whole = {run.queue for run in runs.values() if re.search(site.EXCLUSIVE, run.requests)}
    sizes = (yield from _slots_of(whole)) if whole else {}
    names = "|".join(map(re.escape, (gpu_resource, *site.GPU_NAMES)))
    gpus = {i: re.search(rf"\b({names})=(\d+)\b", run.requests) for i, run in runs.items()}
    complexes = (yield from site.complexes()) if any(gpus.values()) else {}
    found = dict(statuses)
    for job_id, run in runs.items():
        slots, count = int(run.slots), None
        if (asked := gpus[job_id]) and asked[1] in complexes:
            count = int(asked[2]) * (slots if complexes[asked[1]].counted == "YES" else 1)
        is_exclusive = re.search(site.EXCLUSIVE, run.requests)
        found[job_id] = replace(
            statuses[job_id],
            started_at=moment(run.start),
            ended_at=moment(run.end),
            cores=(sizes.get(run.queue) if is_exclusive else slots) or None,
            gpus=count,
        )
    return found


def moment(text: str) -> datetime | None:
    """None also for ``-/-`` and for 1970, which both stand for a run that never began."""
    match = next(filter(None, (re.fullmatch(date, text, re.A) for date in _DATES)), None)
    if not match or match["year"] == "1970":
        return None
    parts = {
        name: _MONTHS.index(part) + 1 if part in _MONTHS else int(part)
        for name, part in match.groupdict().items()
    }
    try:
        return datetime(**parts, tzinfo=timezone.utc)
    except ValueError:
        return None


def _slots_of(queues: set[str]) -> Dialogue[dict[str, int]]:
    """An exclusive job shows only the slots that it asked for, but keeps all the rest idle."""
    result = yield Command(["qstat", "-f", "-xml", "-u", "$user", "-q", ",".join(sorted(queues))])
    sizes = re.findall(r"(?s)<name>([^<]+)</name>.*?<slots_total>(\d+)<", result.stdout)
    return {queue: int(slots) for queue, slots in sizes}
