"""Asks condor_q and condor_history, and reads the jobs' ads."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jobqueue_core import Command, Dialogue, JobState, Result, Status

_ATTRIBUTES = (
    "ClusterId,ProcId,JobStatus,JobBatchName,HoldReasonCode,HoldReason,RemoveReason,"
    "ExitCode,ExitSignal"
)
_IDLE, _REMOVED, _COMPLETED, _HELD = 1, 3, 4, 5
_NOT_READY = {9: "blocked", 10: "preparing"}  # New in HTCondor 25. Both pass by themselves.
# Most failures show as holds. Only these wait for a person, or pass by themselves.
_HOLDS = {1: JobState.HELD, 15: JobState.HELD, 16: JobState.PENDING}
_HISTORY_SCANNED = 10_000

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
    try:
        ads = json.loads(text[text.index("[") :]) if text else []  # No match prints nothing.
        return {f"{ad['ClusterId']:d}.{ad['ProcId']:d}": ad for ad in ads if int(ad["JobStatus"])}
    except (ValueError, LookupError, TypeError):
        raise result.unexpected() from None


def _status(ad: Ad) -> Status:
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
        if "ExitSignal" in ad:
            return Status(JobState.FAILED, f"killed by signal {ad['ExitSignal']}")
        return Status(
            JobState.FAILED if ad.get("ExitCode") else JobState.COMPLETED, "", ad.get("ExitCode")
        )
    return Status(JobState.RUNNING)
