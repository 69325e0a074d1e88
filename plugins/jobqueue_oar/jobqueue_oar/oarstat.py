"""Asks oarstat, and reads its answers."""

from __future__ import annotations

import json
import math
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
# OAR 3's names, which OAR 2 uses too where a site has chosen its output format 3.
_NEWER_NAMES = {
    "start_time": "startTime",
    "stop_time": "stopTime",
    "scheduled_start": "scheduledStart",
}
_COLOUR = r"\x1b\[[0-9;]*m"

LIVE = "state NOT IN ('Terminated', 'Error')"

Job = Mapping[str, Any]


def statuses(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    result = yield _ask(job_ids, "-s")
    if not result.checked().stdout.strip():  # With -s, even no match prints {}.
        raise result.unexpected()
    words = _read(result)
    _check(list(words.values()))
    details = yield from _details(words)
    found = {job_id: _status(word, details.get(job_id, {})) for job_id, word in words.items()}
    # OAR 3 shows no events, so there any job in error may have been resubmitted.
    resubmitted = {
        job_id: job
        for job_id, job in details.items()
        if words.get(job_id) == "Error"
        and ("events" not in job or "RESUBMIT_JOB_AUTOMATICALLY" in _events(job))
    }
    for job_id, successor in (yield from _successors(resubmitted)).items():
        status, old = _status(successor["state"], successor), found[job_id]
        if status.state is JobState.PENDING:  # As if it had been requeued.
            status = replace(status, node=old.node, interruption=old.interruption)
        found[job_id] = status
    return found


def find(tag: str) -> Dialogue[list[str]]:
    jobs = _read((yield Command(["oarstat", "-J", "--sql", f"job_name LIKE '%-{tag}' AND {LIVE}"])))
    # A job that OAR has resubmitted has a later id than the rest of its array.
    return sorted(jobs, key=lambda job_id: (_place(jobs[job_id])[1], int(job_id)))


def resubmissions_of(job_ids: Sequence[str]) -> str:
    """SQL for the jobs that OAR has put in the place of these, however many times over.

    It does so after a node's failure, and after pre-empting an idempotent job. Each has a new id,
    but keeps its place in the array, and every job is in an array.
    """
    places = f"SELECT array_id, array_index FROM jobs WHERE {one_of(job_ids)}"
    return f"resubmit_job_id > 0 AND array_id > 0 AND (array_id, array_index) IN ({places})"


def one_of(job_ids: Sequence[str]) -> str:
    return f"job_id IN ({', '.join(str(int(job_id)) for job_id in job_ids)})"


def _successors(jobs: Mapping[str, Job]) -> Dialogue[dict[str, Job]]:
    """For each of these jobs that OAR has resubmitted, the latest in its place."""
    if not jobs:
        return {}
    found = _read((yield Command(["oarstat", "-J", "-f", "--sql", resubmissions_of(list(jobs))])))
    _check([job.get("state") if isinstance(job, dict) else job for job in found.values()])
    latest = {_place(found[job_id]): found[job_id] for job_id in sorted(found, key=int)}
    return {job_id: latest[_place(job)] for job_id, job in jobs.items() if _place(job) in latest}


def _place(job: object) -> tuple[int, int]:
    if not isinstance(job, dict):
        return 0, 0
    return _number(job.get("array_id")), _number(job.get("array_index"))


def _check(words: Sequence[object]) -> None:
    if not all(isinstance(word, str) and word in _STATE_OF for word in words):
        raise CommandError(f"oarstat shows an unknown state among {words!r:.200}.")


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
    # OAR 3 colours its JSON wherever FORCE_COLOR is set, as it is under Jupyter.
    text = re.sub(_COLOUR, "", result.checked().stdout).strip()
    if not text and re.search(r"(?i)error|failed", result.stderr):
        raise result.unexpected()
    try:
        jobs = json.loads(text[text.index("{") :]) if text else {}  # No match prints nothing.
        return {str(int(job_id)): job for job_id, job in jobs.items()}
    except ValueError:
        raise result.unexpected() from None


def _status(word: str, job: Job) -> Status:
    job = {_NEWER_NAMES.get(name, name): value for name, value in job.items()}
    state, events = _STATE_OF[word], _events(job)
    if state.ended and job:
        status = _ending(job, events)
    elif word == "Hold":
        status = Status(state, "Hold (see oarresume)")
    elif word == "Waiting" and job.get("state") == word:  # It may have started since.
        status = _waiting(job)
    elif word == "Running":
        status = Status(state, deadline=_deadline(job, events))
    else:
        status = Status(state)
    status = replace(status, node=_node(job), interruption=_interruption(word, events))
    return _with_grant(status, job) if state.ended or state is JobState.RUNNING else status


def _with_grant(status: Status, job: Job) -> Status:
    resources, start = job.get("assigned_resources"), _moment(job.get("startTime"))
    # A job that is deleted while it waits gets a start too.
    if not start or not (resources or _number(job.get("assigned_moldable_job"))):
        return status
    request, cores = str(job.get("wanted_resources") or job.get("initial_request")), None
    # A resource is a core, unless the job also asks for others, such as licences or disks.
    if not re.search(r"type\s*=\s*'(?!default')", request):
        summary = re.match(r"R=([0-9]{1,9}),", str(job.get("message")))  # All that OAR 3 shows.
        cores = len(resources) if isinstance(resources, list) else summary and int(summary[1])
    # The levels of a request multiply. Of several requests, OAR does not say which it met.
    levels = re.fullmatch(r'-l "(?:\{[^{}]*\})?((?:/\w+=\d{1,4})*/gpu=\d{1,4})[^+"]*" ?', request)
    return replace(
        status,
        started_at=start,
        ended_at=_moment(job.get("stopTime")) if status.state.ended else None,
        cores=cores,
        gpus=math.prod(map(int, re.findall(r"=(\d+)", levels[1]))) if levels else None,
    )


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
    start, limit = _number(job.get("startTime")), _number(job.get("walltime"))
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


def _number(value: object) -> int:
    """Zero if unknown. A number may come as a string, depending on the database."""
    return int(str(value)) if re.fullmatch(r"[0-9]{1,10}", str(value)) else 0


def _moment(value: object) -> datetime | None:
    seconds = _number(value)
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
