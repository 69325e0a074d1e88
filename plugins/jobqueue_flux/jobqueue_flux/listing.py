"""Asks ``flux jobs``, and reads its JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from jobqueue_core import Command, Dialogue, Interruption, JobState, Status

# An id starts with "ƒ" in a UTF-8 locale. We keep the spelling that every locale can print.
PLAIN_IDS = {"FLUX_F58_FORCE_ASCII": "1"}
_ID = re.compile(r"[fƒ]([1-9A-HJ-NP-Za-km-z]{4,11})")

# By the job's state, or by its result once it has one.
_STATES = {
    **dict.fromkeys(("NEW", "DEPEND", "PRIORITY", "SCHED"), JobState.PENDING),
    **dict.fromkeys(("RUN", "CLEANUP"), JobState.RUNNING),
    "COMPLETED": JobState.COMPLETED,
    "FAILED": JobState.FAILED,
    "CANCELED": JobState.CANCELLED,
    "TIMEOUT": JobState.TIMEOUT,
}


@dataclass(frozen=True)
class Job:
    """One entry of the listing."""

    id: str
    name: str
    status: Status


def ids_in(text: str) -> list[str]:
    """Those that stand on a line of their own."""
    matches = (_ID.fullmatch(line.strip()) for line in text.splitlines())
    return [f"f{match[1]}" for match in matches if match]


def jobs(arguments: Sequence[str]) -> Dialogue[list[Job]]:
    result = yield Command(["flux", "jobs", "--json", *arguments], env=PLAIN_IDS)
    if result.returncode == 1 and re.fullmatch(r"(JobID \S+ unknown\s*)+", result.stderr):
        return []  # All have been purged. Beside one that is known, the exit code is 0.
    try:
        listed = json.loads(result.checked().stdout)
        # The answer for a single id is the bare entry.
        return [_job(entry) for entry in listed.get("jobs", [listed])]
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, OSError):
        raise result.unexpected() from None


def with_tag(listed: Iterable[Job], tag: str) -> list[str]:
    """The ids of one submission, in the order of the copies' numbers, which end their names."""
    numbered = [
        (int(match[1] or 1), job.id)
        for job in listed
        if (match := re.search(rf"-{re.escape(tag)}(?:\.([0-9]+))?$", job.name))
    ]
    return [job_id for _, job_id in sorted(numbered)]


def _job(entry: dict[str, Any]) -> Job:
    return Job(entry["jobid"].replace("ƒ", "f"), str(entry.get("name", "")), _status(entry))


def _status(entry: dict[str, Any]) -> Status:
    state = _STATES[entry.get("result") or entry["state"]]
    scheduling = entry.get("annotations", {}).get("sched", {})
    if state is JobState.PENDING:
        if entry.get("urgency") == 0:  # A held job has no state of its own.
            return Status(JobState.HELD, "urgency 0")
        reason = scheduling.get("reason_pending") or ", ".join(entry.get("dependencies", ()))
        return Status(state, reason, expected_start=_moment(scheduling.get("t_estimate")))
    exception, code = entry.get("exception", {}), entry.get("returncode")
    has_run = "t_run" in entry
    note = exception.get("note") or ""
    # The exception's type does not tell: a job that has lost a node was seen to have "exec".
    lost_node = exception.get("type") == "node-failure" or note.startswith("node failure")
    return Status(
        state,
        note,
        # For a job that never ran, Flux makes up a code.
        code if isinstance(code, int) and has_run else None,
        node=_first_node(entry.get("nodelist", "")),
        started_at=_moment(entry.get("t_run")),
        ended_at=_moment(entry.get("t_inactive")) if has_run else None,
        # Until a job runs, this is only its request, which may be for whole nodes.
        cores=entry["ncores"] if has_run and isinstance(entry.get("ncores"), int) else None,
        gpus=_gpus(str(scheduling.get("resource_summary"))) if has_run else None,
        deadline=None if state.ended else _moment(entry.get("expiration")),
        interruption=Interruption.NODE_FAILED if lost_node else None,
        unsatisfiable=exception.get("type") == "alloc",
    )


def _first_node(hostlist: str) -> str:
    """Of ``node[2-3,7],gpu1``, that is ``node2``. It runs the script."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", hostlist).partition(",")[0]


def _gpus(summary: str) -> int | None:
    """Of ``rank[0-1]/core[0-3],gpu[0,2] rank2/core0``. Only the built-in scheduler gives it."""
    ids = r"(\[[0-9,-]+\]|[0-9]+)"
    parts = re.findall(rf"rank{ids}/\S*gpu{ids}", summary)
    return sum(_size(ranks) * _size(gpus) for ranks, gpus in parts) or None


def _size(idset: str) -> int:
    ranges = re.findall(r"([0-9]+)(?:-([0-9]+))?", idset)
    return sum(int(last or first) - int(first) + 1 for first, last in ranges)


def _moment(seconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(seconds, timezone.utc) if seconds else None
