"""Asks qacct how jobs ended. It has a record for each run, some seconds after the run."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jobqueue_core import Command, Dialogue, Interruption, JobSpec, JobState, Status
from jobqueue_sge import grants

_JOBS_LOOKED_UP = 10  # qacct takes one job or array at a time, and reads its whole file for each.

# Values of "failed", as sge_status(5) lists them.
_NO_FAILURE, _KILLED = 0, 100
_RESCHEDULED = (24, 25)
_NODE_LOST = (19, 21)

Record = Mapping[str, str]


def endings(job: JobSpec, job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    """The fate of each of these jobs and tasks whose last run is on record."""
    numbers = list(dict.fromkeys(job_id.partition(".")[0] for job_id in job_ids))
    last_runs = {}
    for number in numbers[:_JOBS_LOOKED_UP]:
        result = yield Command(["qacct", "-j", number], env=grants.IN_UTC)
        if re.search(r"job id \d+ not found", result.stderr):
            continue
        for block in re.split(r"(?m)^=+$", result.checked().stdout):
            record = dict(re.findall(r"(?m)^(\w+) +(.*?) *$", block))
            # Job numbers wrap around, so an old record may be that of a stranger.
            if record.get("jobname", "").startswith(job.name):
                last_runs[_id_of(record)] = record
    found = {}
    for job_id in job_ids:
        if job_id in last_runs and (status := _ending(last_runs[job_id], job)):
            found[job_id] = replace(status, node=last_runs[job_id].get("hostname", ""))
    runs = {job_id: _run(last_runs[job_id]) for job_id in found}
    return (yield from grants.with_grants(found, runs, job.options.gpu_resource))


def _run(record: Record) -> grants.Run:
    start, end, slots, queue, host, requests = (
        record.get(name, "")
        for name in ("start_time", "end_time", "slots", "qname", "hostname", "category")
    )
    return grants.Run(start, end, slots, f"{queue}@{host}", requests)


def _id_of(record: Record) -> str:
    number, task = record.get("jobnumber", ""), record.get("taskid", "")
    return f"{number}.{task}" if task.isdecimal() else number


def _ending(record: Record, job: JobSpec) -> Status | None:
    failed, code = _number(record.get("failed")), _number(record.get("exit_status"))
    if failed is None or failed in _RESCHEDULED:
        return None  # The job outlived this run, so its end is not on record.
    if failed == _NO_FAILURE:
        return Status(JobState.FAILED if code else JobState.COMPLETED, "", code)
    words = record["failed"].partition(":")[2].strip()
    if failed in _NODE_LOST:
        return Status(JobState.FAILED, words, interruption=Interruption.NODE_FAILED)
    # One wording serves the limits of time, CPU and memory, so the clock has to tell.
    if (failed == _KILLED or "h_rt" in words) and _used_its_time(record, job):
        return Status(JobState.TIMEOUT, "reached h_rt", code)
    if failed == _KILLED and code == 137:
        return Status(JobState.CANCELLED, "by qdel, or by another SIGKILL", code)
    if failed == _KILLED:
        return Status(JobState.FAILED, "killed by a signal", code)
    return Status(JobState.FAILED, words, code or None)


def _used_its_time(record: Record, job: JobSpec) -> bool:
    used = _number(record.get("ru_wallclock"))
    # Not every Grid Engine records the request, which the user's directives may have set.
    if requested := re.search(r"\bh_rt=([0-9]{1,9})(?![0-9:])", record.get("category", "")):
        limit = float(requested[1])
    elif job.walltime and "walltime" not in job.user_settings:
        limit = job.walltime.total_seconds()
    else:
        return False
    return used is not None and used >= limit


def _number(text: str | None) -> int | None:
    """The number that starts a value such as ``137 (Killed)`` or ``6s``."""
    digits = re.match(r"[0-9]{1,9}", text or "")
    return int(digits[0]) if digits else None
