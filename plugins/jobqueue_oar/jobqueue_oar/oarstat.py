"""Asks oarstat, and reads its answers."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jobqueue_core import Command, CommandError, Dialogue, JobState, Result, Status

_STATES = {
    JobState.PENDING: "Waiting toLaunch Launching toAckReservation",
    JobState.HELD: "Hold",
    JobState.RUNNING: "Running Resuming Suspended Finishing toError",
    JobState.COMPLETED: "Terminated",
    JobState.FAILED: "Error",
}
_STATE_OF = {word: state for state, words in _STATES.items() for word in words.split()}
# The first of these that a job has counts: the walltime leaves a FRAG_JOB_REQUEST too.
_EVENTS = {
    "WALLTIME": JobState.TIMEOUT,
    "BESTEFFORT_KILL": JobState.FAILED,
    "OUTPUT_FILES": JobState.FAILED,
    "WORKING_DIRECTORY": JobState.FAILED,
    "FRAG_JOB_REQUEST": JobState.CANCELLED,
}


def statuses(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    words = _read((yield _ask(job_ids, "-s")))
    if not all(isinstance(word, str) and word in _STATE_OF for word in words.values()):
        raise CommandError(f"oarstat shows an unknown state among {words!r:.200}.")
    found = {
        i: Status(_STATE_OF[w], "Hold (see oarresume)" * (w == "Hold")) for i, w in words.items()
    }
    if ended := [job_id for job_id, status in found.items() if status.state.ended]:
        details = _read((yield _ask(ended, "-f")))
        found |= {i: _ending(details[i]) for i in ended if isinstance(details.get(i), dict)}
    return found


def find(tag: str) -> Dialogue[list[str]]:
    live = f"job_name LIKE '%-{tag}' AND state NOT IN ('Terminated', 'Error')"
    jobs = _read((yield Command(["oarstat", "-J", "--sql", live])))
    return sorted(jobs, key=int)


def _ask(job_ids: Sequence[str], detail: str) -> Command:
    # Without a -j of its own, an id is silently dropped.
    return Command(["oarstat", "-J", detail, *(word for i in job_ids for word in ("-j", i))])


def _read(result: Result) -> dict[str, Any]:
    text = result.checked().stdout.strip()
    try:
        jobs = json.loads(text[text.index("{") :]) if text else {}  # No match prints nothing.
        return {str(int(job_id)): job for job_id, job in jobs.items()}
    except ValueError:
        raise result.unexpected() from None


def _ending(job: Mapping[str, Any]) -> Status:
    events = {event["type"]: event["description"] for event in job.get("events") or ()}
    if job.get("exit_code") is None:
        kind = next((kind for kind in _EVENTS if kind in events), None)
        return (
            Status(_EVENTS[kind], events[kind])
            if kind
            else Status(JobState.FAILED, " ".join(events))
        )
    code, signal = divmod(int(job["exit_code"]), 256)  # A raw wait status.
    if signal:
        return Status(JobState.FAILED, f"killed by signal {signal % 128}")
    return Status(JobState.FAILED if code else JobState.COMPLETED, "", code)
