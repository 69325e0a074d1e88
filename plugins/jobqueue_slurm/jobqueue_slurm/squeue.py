"""Asks squeue, and reads its answers."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone

from jobqueue_core import Command, CommandError, Dialogue, Interruption, JobState, Result, Status
from jobqueue_slurm import states

# JobArrayID, because JobID changes when an element starts. Free text goes last.
_FIELDS = "JobArrayID:|,State:|,exit_code:|,BatchHost:|,StartTime:|,EndTime:|,PreemptTime:|,Reason:"
_TIME = r"([\w/:-]*)\|"
_ROW = (
    r"(\d\S*?)\|([A-Z_]+)\|(\d{1,3}:\d{1,3}|\d{0,10})\|"
    rf"(?:([^|\s]*)\|{_TIME}{_TIME}{_TIME})?(.*)"  # The state is of use even without the times.
)
# For a request that breaks a partition's limit: sinfo's field for that limit, and its unit.
_LIMITS = {
    "PartitionTimeLimit": ("%l", ""),
    "PartitionNodeLimit": ("%s", " nodes"),
}


def on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def statuses(numbers: Sequence[str], cluster: str) -> Dialogue[dict[str, Status]]:
    result = yield _squeue(cluster, "--array", "--states=all", f"--Format={_FIELDS}")
    ours, found = set(numbers), {}
    for job_id, word, *rest in _rows(result, _ROW):
        if job_id.partition("_")[0] in ours:
            if word not in states.STATE_OF:
                raise CommandError(f"squeue shows job {job_id} in the unknown state {word}.")
            found[job_id] = _status(word, *rest)
    if stuck := {i: status for i, status in found.items() if status.state is JobState.STUCK}:
        found |= yield from _look_into(stuck, cluster)
    return {f"{i};{cluster}" if cluster else i: status for i, status in found.items()}


def find(tag: str, clusters: str) -> Dialogue[list[str]]:
    result = yield _squeue(clusters, "--Format=ArrayJobID:|,Cluster:|,Name:")
    rows = _rows(result, r"(\d+)\|([^|]*)\|(.*)")
    ids = (f"{n};{at}" if clusters else n for n, at, name in rows if name.endswith(f"-{tag}"))
    return list(dict.fromkeys(ids))


def _squeue(cluster: str, *flags: str) -> Command:
    # By user: with a list of ids, the controller sends every job of everybody.
    argv = ["squeue", *on(cluster), "--me", "--all", "--noheader", *flags]
    return Command(argv, env={"SQUEUE_*": None, "SLURM_TIME_FORMAT": "%s"})


def _rows(result: Result, pattern: str) -> list[tuple[str, ...]]:
    rows, noise = [], []
    for line in filter(None, map(str.strip, result.checked().stdout.splitlines())):
        if row := re.fullmatch(pattern, line, re.A):
            rows.append(row.groups(""))
        else:
            noise.append(line)
    # A banner beside good rows is harmless. A broken row, or noise alone, is not.
    if (noise and not rows) or any(re.match(r"\d\S*\|", line) for line in noise):
        raise result.unexpected()
    if not rows and "error" in result.stderr:
        raise CommandError(result.message)
    return rows


@functools.lru_cache(maxsize=256)  # The waiting rows of an array are all alike.
def _status(
    word: str, ending: str, host: str, start: str, end: str, preempted_at: str, reason: str
) -> Status:
    interruption = states.INTERRUPTION_OF.get(word)
    # In its grace time a job is still RUNNING, and if it exits by then, it is COMPLETED.
    if not interruption and _moment(preempted_at):
        interruption = Interruption.PREEMPTED
    return replace(
        states.status(word, ending, reason),
        node="" if host == "n/a" else host,
        expected_start=_moment(start) if word == "PENDING" else None,
        started_at=_moment(start) if word == "RUNNING" else None,
        # While a job is suspended, its end has not yet been put off.
        deadline=_moment(end) if word == "RUNNING" else None,
        interruption=interruption,
    )


def _moment(text: str) -> datetime | None:
    """Slurm has several words for no time, such as N/A and Unknown."""
    return (
        datetime.fromtimestamp(int(text), timezone.utc) if re.fullmatch(r"\d{9,10}", text) else None
    )


def _look_into(stuck: dict[str, Status], cluster: str) -> Dialogue[dict[str, Status]]:
    """Statuses that say more of jobs which seem unable ever to start."""
    result = yield _squeue(cluster, "--array", "--Format=JobArrayID:|,Partition:")
    better: dict[str, Status] = {}
    limits: dict[tuple[str, str], str] = {}
    for job_id, partition in _rows(result, r"(\d\S*?)\|(.*)"):
        if job_id not in stuck:
            continue
        reason = stuck[job_id].reason
        word = reason.partition(" ")[0]
        if "," in partition:  # Of several partitions, the reason speaks only of the last one tried.
            better[job_id] = Status(JobState.PENDING, reason)
        elif word in _LIMITS:
            if (partition, word) not in limits:
                limits[partition, word] = yield from _limit(partition, cluster, *_LIMITS[word])
            better[job_id] = Status(JobState.STUCK, reason + limits[partition, word])
    return better


def _limit(partition: str, cluster: str, field: str, unit: str) -> Dialogue[str]:
    argv = ["sinfo", *on(cluster), "--noheader", f"--partition={partition}", f"--format={field}"]
    result = yield Command(argv, env={"SINFO_*": None})
    values = re.findall(r"(?m)^\d[\w:-]*$", result.stdout)
    return f"; {partition} allows {values[0]}{unit}" if values else ""
