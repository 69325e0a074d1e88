"""Asks condor_q and condor_history, and reads the jobs' ads."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from jobqueue_core import Command, Dialogue, Interruption, JobState, Result, Status

_ATTRIBUTES = (
    "ClusterId,ProcId,JobStatus,JobBatchName,HoldReasonCode,HoldReason,RemoveReason,"
    "ExitCode,ExitSignal,ExitBySignal,RemoteHost,LastRemoteHost,LastJobStatus,LastVacateTime,"
    "VacateReasonCode,EnteredCurrentStatus,PeriodicRemove,JobCurrentStartDate,"
    "JobCurrentStartExecutingDate,AllowedJobDuration,AllowedExecuteDuration,MaxRuntime,"
    "LastRemoteWallClockTime,CpusProvisioned,GPUsProvisioned"
)
_IDLE, _RUNNING, _REMOVED, _COMPLETED, _HELD, _SENDING_OUTPUT, _SUSPENDED = range(1, 8)
_ON_A_NODE = (_RUNNING, _SENDING_OUTPUT, _SUSPENDED)
_NOT_READY = {9: "blocked", 10: "preparing"}  # New in HTCondor 25. Both pass by themselves.
# Most failures show as holds. Only these wait for a person, or pass by themselves.
_HOLDS = {1: JobState.HELD, 15: JobState.HELD, 16: JobState.PENDING}
_HISTORY_SCANNED = 10_000

# Values of VacateReasonCode. Those in neither list say that the job could not be started or run.
_NODE_LOST = (1008, 1012)  # No reconnection within the lease; the node's daemon died.
_EVICTED = (1000, 1001, 1004, 1005, 1009, 1010, 1011, *range(1013, 1020))

# Each limit in seconds, with the time from which it counts. MaxRuntime is a custom of many sites.
_LIMITS = {
    "AllowedJobDuration": "JobCurrentStartDate",
    "AllowedExecuteDuration": "JobCurrentStartExecutingDate",
    "MaxRuntime": "JobCurrentStartDate",
}
_RECORDING_LAG = 5  # Seconds by which the times of one start may differ.
# The walltime as build_header writes it. Any other expression could mean anything.
_OUR_REMOVAL = r"/Expr\(JobStatus == 2 && time\(\) - EnteredCurrentStatus > ([0-9]{1,9})\)/"

Ad = Mapping[str, Any]


def statuses(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    ads = _read((yield _ask("condor_q", *_clusters(job_ids))))
    if ended := [job_id for job_id in job_ids if job_id not in ads]:
        limits = ["-match", str(len(ended)), "-scanlimit", str(_HISTORY_SCANNED)]
        history = yield _ask("condor_history", *ended, *limits)
        if history.returncode == 0:  # It only adds causes, and not every host has it.
            ads = _read(history) | ads
    return {job_id: _status(ad) for job_id, ad in ads.items()}


def find(tag: str) -> Dialogue[list[str]]:
    live = f"JobStatus != {_REMOVED} && JobStatus != {_COMPLETED}"
    ads = _read(
        (yield _ask("condor_q", "-constraint", f'regexp("-{tag}$", JobBatchName) && {live}'))
    )
    ours = (i for i, ad in ads.items() if str(ad.get("JobBatchName")).endswith(f"-{tag}"))
    return sorted(ours, key=lambda job_id: [int(part) for part in job_id.split(".")])


def _ask(program: str, *arguments: str) -> Command:
    return Command([program, *arguments, "-json", "-attributes", _ATTRIBUTES])


def _clusters(job_ids: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(job_id.partition(".")[0] for job_id in job_ids))


def _read(result: Result) -> dict[str, Ad]:
    text = result.checked().stdout.strip()
    if not text and re.search(r"(?i)error|failed", result.stderr):
        raise result.unexpected()
    try:
        ads = json.loads(text[text.index("[") :]) if text else []  # No match prints nothing.
        return {f"{ad['ClusterId']:d}.{ad['ProcId']:d}": ad for ad in ads if int(ad["JobStatus"])}
    except (ValueError, LookupError, TypeError):
        raise result.unexpected() from None


def _status(ad: Ad) -> Status:
    slot = ad.get("RemoteHost") or ad.get("LastRemoteHost")  # Such as "slot1_2@node1".
    host = re.fullmatch(r"(?:.*@)?([\w.-]+)", slot) if isinstance(slot, str) else None
    status = replace(
        _state(ad),
        node=host[1] if host else "",
        deadline=_deadline(ad) if ad["JobStatus"] == _RUNNING else None,
        interruption=_interruption(ad),
    )
    # A job that waits again still has the attributes of its last run.
    return status if status.state is JobState.PENDING else _with_grant(status, ad)


def _with_grant(status: Status, ad: Ad) -> Status:
    start = ad.get("JobCurrentStartDate")
    if not (isinstance(start, int) and start and _moment(start)):
        return status
    end = None
    # A job that was removed or held keeps its slot, and its RemoteHost, until it has stopped.
    if ad["JobStatus"] == _COMPLETED or not (ad["JobStatus"] in _ON_A_NODE or "RemoteHost" in ad):
        if (lasted := _count(ad.get("LastRemoteWallClockTime"))) is not None:
            end = start + lasted
        elif ad.get("LastJobStatus") in _ON_A_NODE:
            end = ad.get("EnteredCurrentStatus")
    any_case = {name.lower(): value for name, value in ad.items()}  # Sites spell GPUs and Gpus.
    return replace(
        status,
        started_at=_moment(start),
        ended_at=_moment(end),
        cores=_count(any_case.get("cpusprovisioned")) or None,
        gpus=_count(any_case.get("gpusprovisioned")),
    )


def _count(value: object) -> int | None:
    return round(value) if isinstance(value, int | float) and 0 <= value < 2**31 else None


def _state(ad: Ad) -> Status:
    code = ad["JobStatus"]
    if code == _IDLE:
        return Status(JobState.PENDING, "idle (see condor_q -better-analyze)")
    if code in _NOT_READY:
        return Status(JobState.PENDING, _NOT_READY[code])
    if code == _HELD:
        return Status(
            _HOLDS.get(ad.get("HoldReasonCode", 0), JobState.STUCK), ad.get("HoldReason", "")
        )
    if code == _REMOVED:
        reason = str(ad.get("RemoveReason", ""))
        if "EnteredCurrentStatus" in reason:
            return Status(JobState.TIMEOUT, reason)
        by_hand = "condor_rm" in reason or not reason
        return Status(JobState.CANCELLED if by_hand else JobState.FAILED, reason)
    if code == _COMPLETED:
        # The signal may be left over from an earlier run, which was evicted.
        if "ExitSignal" in ad and ad.get("ExitBySignal", True):
            return Status(JobState.FAILED, f"killed by signal {ad['ExitSignal']}")
        return Status(
            JobState.FAILED if ad.get("ExitCode") else JobState.COMPLETED, "", ad.get("ExitCode")
        )
    return Status(JobState.RUNNING)


def _interruption(ad: Ad) -> Interruption | None:
    if ad["JobStatus"] == _SUSPENDED:
        return Interruption.SUSPENDED
    # An eviction shows only once it is over, and until the job runs again.
    if ad["JobStatus"] != _IDLE or ad.get("LastJobStatus") not in (_RUNNING, _SUSPENDED):
        return None
    cause = ad.get("VacateReasonCode")
    if cause in _NODE_LOST:
        return Interruption.NODE_FAILED
    if cause in _EVICTED or (not cause and "LastVacateTime" in ad):  # Old versions have no codes.
        return Interruption.PREEMPTED
    return None


def _deadline(ad: Ad) -> datetime | None:
    """The first limit that the job will reach, of those that its ad states plainly."""
    limits = [(ad.get(since), ad.get(limit)) for limit, since in _LIMITS.items()]
    if removal := re.fullmatch(_OUR_REMOVAL, str(ad.get("PeriodicRemove"))):
        limits.append((ad.get("EnteredCurrentStatus"), int(removal[1])))
    began, ends = ad.get("JobCurrentStartDate"), []
    for start, seconds in limits:
        if not (isinstance(began, int) and isinstance(start, int) and isinstance(seconds, int)):
            continue
        # While a new run gets its input files, the ad has the executing date of the run before.
        if seconds > 0 and start >= began - _RECORDING_LAG:
            ends.append(start + seconds)
    return _moment(min(ends, default=None))


def _moment(seconds: object) -> datetime | None:
    try:
        return datetime.fromtimestamp(seconds, timezone.utc) if isinstance(seconds, int) else None
    except (ValueError, OverflowError, OSError):
        return None
