"""Asks oarstat, and reads its answers."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from jobqueue_core import Command, CommandError, Dialogue, Interruption, JobState, Result, Status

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
# For each of these, OAR ends the job and marks its node as suspected.
_NODE_FAULTS = {
    "PING_CHECKER_NODE_SUSPECTED",
    "CPUSET_ERROR",
    "PROLOGUE_ERROR",
    "CANNOT_WRITE_NODE_FILE",
    "CANNOT_WRITE_PID_FILE",
    "CANNOT_CREATE_TMP_DIRECTORY",
    "LAUNCHING_OAREXEC_TIMEOUT",
    "SSH_TRANSFER_TIMEOUT",
    "EXIT_VALUE_OAREXEC",
}
_LIVE_JOBS_DETAILED = 200  # The details of each take several queries of the site's database.

Job = Mapping[str, Any]


def statuses(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    words = _read((yield _ask(job_ids, "-s")))
    if not all(isinstance(word, str) and word in _STATE_OF for word in words.values()):
        raise CommandError(f"oarstat shows an unknown state among {words!r:.200}.")
    details = yield from _details(words)
    return {job_id: _status(word, details.get(job_id, {})) for job_id, word in words.items()}


def find(tag: str) -> Dialogue[list[str]]:
    live = f"job_name LIKE '%-{tag}' AND state NOT IN ('Terminated', 'Error')"
    jobs = _read((yield Command(["oarstat", "-J", "--sql", live])))
    return sorted(jobs, key=int)


def _details(words: Mapping[str, str]) -> Dialogue[dict[str, Job]]:
    """The full records of all ended jobs, and of as many others as is polite."""
    ended = [job_id for job_id, word in words.items() if _STATE_OF[word].ended]
    running = [job_id for job_id, word in words.items() if _STATE_OF[word] is JobState.RUNNING]
    waiting = [job_id for job_id, word in words.items() if word == "Waiting"]
    wanted = ended + (running + waiting)[:_LIVE_JOBS_DETAILED]
    if not wanted:
        return {}
    try:
        jobs = _read((yield _ask(wanted, "-f")))
    except CommandError:
        if ended:
            raise  # Without its record, a job that failed would pass for one that did not.
        return {}
    return {job_id: job for job_id, job in jobs.items() if isinstance(job, dict)}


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


def _status(word: str, job: Job) -> Status:
    state, events = _STATE_OF[word], _events(job)
    if state.ended and job:
        status = _ending(job, events)
    elif word == "Hold":
        status = Status(state, "Hold (see oarresume)")
    elif word == "Waiting" and job.get("state") == word:  # It may have started since.
        status = _waiting(job)
    elif word == "Running":
        status = Status(
            state, started_at=_moment(job.get("startTime")), deadline=_deadline(job, events)
        )
    else:
        status = Status(state)
    return replace(status, node=_node(job), interruption=_interruption(word, events))


def _events(job: Job) -> dict[str, str]:
    """The description of each kind of event that the job has had."""
    events = {}
    for event in job["events"] if isinstance(job.get("events"), list) else ():
        if isinstance(event, dict):
            description = str(event.get("description"))
            # A change of the limit has the same type as reaching it.
            if "walltime change" not in description:
                events[str(event.get("type"))] = description
    return events


def _waiting(job: Job) -> Status:
    start, message = _moment(job.get("scheduledStart")), str(job.get("message") or "")
    if message and not message.startswith("R="):  # That only sums up the request.
        return Status(JobState.PENDING, message, expected_start=start)
    if "scheduledStart" in job and not start:
        # Only an administrator can ask whether a queue is stopped.
        return Status(JobState.PENDING, "no start is planned yet; its queue may be stopped")
    return Status(JobState.PENDING, expected_start=start)


def _deadline(job: Job, events: Mapping[str, str]) -> datetime | None:
    if "HOLD_RUNNING_JOB" in events:
        return None  # OAR adds the time for which the job was suspended, and does not show it.
    start, limit = _seconds(job.get("startTime")), _seconds(job.get("walltime"))
    return _moment(start + limit) if start and limit else None


def _node(job: Job) -> str:
    hosts = job.get("assigned_network_address")
    # Several are listed by name, which does not tell where the script runs.
    if isinstance(hosts, list) and len(hosts) == 1 and isinstance(hosts[0], str):
        return hosts[0]
    return ""


def _interruption(word: str, events: Mapping[str, str]) -> Interruption | None:
    if "BESTEFFORT_KILL" in events:
        return Interruption.PREEMPTED
    if word == "Suspended":
        return Interruption.SUSPENDED
    if word == "Error" and events.keys() & _NODE_FAULTS:
        return Interruption.NODE_FAILED
    return None


def _seconds(value: object) -> int:
    """Zero if unknown. A number may come as a string, depending on the database."""
    return int(str(value)) if re.fullmatch(r"[0-9]{1,10}", str(value)) else 0


def _moment(value: object) -> datetime | None:
    seconds = _seconds(value)
    return datetime.fromtimestamp(seconds, timezone.utc) if seconds else None


def _ending(job: Job, events: Mapping[str, str]) -> Status:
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
