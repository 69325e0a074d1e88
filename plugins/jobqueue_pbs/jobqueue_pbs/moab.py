"""Where Moab differs from Torque. It follows Moab's manual, and has not been run on one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from xml.etree import ElementTree

from jobqueue_core import (
    Command,
    CommandError,
    Dialogue,
    Failure,
    Interruption,
    JobSpec,
    JobState,
    Result,
    Status,
    Variables,
    hookimpl,
)
from jobqueue_pbs import grants, times, torque

_STATES = {
    JobState.PENDING: "Idle Deferred NotQueued Blocked Staging Migrated",
    JobState.HELD: "Hold UserHold SystemHold BatchHold",
    JobState.RUNNING: "Starting Running Suspended Canceling",
    JobState.COMPLETED: "Completed",
    JobState.CANCELLED: "Removed",
    JobState.FAILED: "Vacated",
}
_STATE_OF = {word: state for state, words in _STATES.items() for word in words.split()}
_INTERRUPTIONS = {"Suspended": Interruption.SUSPENDED, "Vacated": Interruption.NODE_FAILED}
# Without --blocking, showq answers from a cache that may lack the newest jobs.
_LIVE_JOBS = Command(["showq", "--xml", "--blocking"])
# Seconds of running before the processor-seconds tell how many processors there are.
_TO_MEASURE = 60
_FAILURES = {
    Failure.OUTAGE: r"(?i)communication error|cannot (connect|send request)|lost connection|"
    r"client timed out",
    Failure.GONE: r"(?i)invalid job specified|cannot locate job",
}


@dataclass(frozen=True)
class Options:
    """Moab has the options of Torque, with another default."""

    arrays: bool = False  # A site has to turn them on, with ENABLEJOBARRAYS.


@hookimpl
def extends() -> str:
    return "torque"


@hookimpl
def detect() -> Dialogue[bool]:
    result = yield Command(["msub", "--version"])
    return "moab" in (result.stdout + result.stderr).lower()


@hookimpl
def declare_options() -> type:
    return Options


@hookimpl
def edit_header(job: JobSpec, lines: list[str]) -> list[str]:
    """Keep the job off the excluded nodes, unless the user's directives choose nodes by name."""
    requests = " ".join(re.findall(r"-l\s*(\S+)", " ".join(lines)))
    if re.search(r"(?i)excludenodes=|hostlist=|\bhost=|\bnodes=(\S*\+)?[a-z]", requests):
        return lines
    nodes = [node for node in job.excluded_nodes if re.fullmatch(r"[\w.-]+", node, re.A)]
    return [*lines, f"#PBS -l excludenodes={':'.join(nodes)}"] if nodes else lines


@hookimpl
def submit_command(job: JobSpec, script: Path) -> Command:
    array = ["-t", f"{job.unique_name}[1-{job.array_size}]"] if job.array_size > 1 else []
    # -E gives the job Moab's variables, its index among them.
    return Command(["msub", "-E", "-N", job.unique_name, *array, str(script)])


@hookimpl
def parse_job_id(result: Result) -> str:
    bare = [r"(\d+)"] if result.returncode == 0 else []
    return result.job_id(r"([A-Za-z][\w-]*\.\d+)", r"(\d+)\.[A-Za-z][\w.-]*", *bare)


@hookimpl
def classify_failure(result: Result) -> Failure | None:
    return result.classify(_FAILURES)


@hookimpl
def find_submission(job: JobSpec) -> Dialogue[list[str]]:
    jobs = _jobs((yield _LIVE_JOBS))
    ours = (i for i, facts in jobs.items() if re.search(rf"-{job.tag}\b", facts.get("JobName", "")))
    return list(dict.fromkeys(re.split(r"[\[(]", job_id)[0] for job_id in ours))


@hookimpl
def name_array_elements(job_id: str, first: int) -> str:
    return f"{job_id}[{first}]"  # Torque's wrapper leaves out ranges.


@hookimpl
def job_variables(job: JobSpec) -> Variables:
    return replace(torque.job_variables(job), array_index="${MOAB_JOBARRAYINDEX:-}")


@hookimpl
def query_status(job: JobSpec, job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    jobs = _jobs((yield _LIVE_JOBS))
    if not set(job_ids) <= jobs.keys():  # An array never is, and some of its elements may be over.
        jobs = _jobs((yield Command(["showq", "--xml", "-c"]))) | jobs
    # The waiting part of an array may be one row, "15(4)", which then stands for the array.
    return {
        job_id.partition("(")[0]: _state(facts) if "(" in job_id else _status(job, facts)
        for job_id, facts in jobs.items()
        if job_id in job_ids or re.split(r"[\[(]", job_id)[0] in job_ids
    }


@hookimpl
def cancel(job_ids: Sequence[str]) -> Command:
    return Command(["canceljob", *job_ids])


def _jobs(result: Result) -> dict[str, dict[str, str]]:
    document = re.search(r"(?s)<Data>.*</Data>", result.checked().stdout)
    try:
        root = ElementTree.fromstring(document[0] if document else "")
    except (ElementTree.ParseError, ValueError):
        raise result.unexpected() from None
    jobs = {job.get("JobID", ""): job.attrib for job in root.iter("job")}
    # A list that comes with a complaint may lack jobs, which would then seem gone.
    complaint = root.find(".//Error") is not None or re.search(r"(?m)^ERROR", result.stderr)
    if complaint or "" in jobs:
        raise result.unexpected()
    return jobs


def _status(job: JobSpec, facts: dict[str, str]) -> Status:
    status = replace(
        _state(facts),
        node=facts.get("MasterHost", ""),
        interruption=_INTERRUPTIONS.get(facts.get("State", "")),
    )
    start = times.moment(facts.get("StartTime"))
    if not start or status.state in (JobState.PENDING, JobState.HELD):
        return status
    return replace(
        status,
        started_at=start,
        ended_at=times.moment(facts.get("CompletionTime")) if status.state.ended else None,
        deadline=_deadline(facts),
        cores=_cores(job, facts),
    )


def _cores(job: JobSpec, facts: dict[str, str]) -> int | None:
    """``ReqProcs`` is only the request. Moab charges for the processor-seconds it has dedicated."""
    asked, seconds = grants.count(facts.get("ReqProcs")), grants.count(facts.get("AWDuration"))
    dedicated = grants.count(facts.get("StatPSDed", "").partition(".")[0])
    if asked and dedicated and seconds and seconds >= _TO_MEASURE:
        measured = round(dedicated / seconds)
        if measured > 1.1 * asked:  # The two counters are not read at the same moment.
            return measured
    return None if torque.is_exclusive(job) else asked or None


def _state(facts: dict[str, str]) -> Status:
    word, code = facts.get("State", ""), facts.get("CompletionCode", "")
    if word not in _STATE_OF:
        raise CommandError(f"showq shows a job in the unknown state {word!r}.")
    if code.startswith("CNCLD") or code == torque.DELETED:
        used, limit = (times.duration(facts.get(name)) for name in ("AWDuration", "ReqAWDuration"))
        return torque.deleted(used, limit)
    if word == "Completed" and code in torque.LIMITS:
        return torque.LIMITS[code]
    if word == "Completed" and re.fullmatch(r"-?[0-9]{1,9}", code):
        return Status(JobState.FAILED if int(code) else JobState.COMPLETED, "", int(code))
    if word == "Idle":
        return Status(JobState.PENDING, facts.get("Description") or facts.get("BlockReason", ""))
    return Status(_STATE_OF[word], "" if word in ("Running", "Completed") else word)


def _deadline(facts: dict[str, str]) -> datetime | None:
    start = times.moment(facts.get("StartTime"))
    limit = times.duration(facts.get("ReqAWDuration"))
    # Whether a suspension counts against the limit is up to the resource manager.
    if facts.get("State") != "Running" or facts.get("SuspendDuration", "0") != "0":
        return None
    return times.after(start, limit) if start and limit else None
