"""Asks squeue, and reads its answers."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from jobqueue_core import Command, CommandError, Dialogue, Interruption, JobState, Result, Status
from jobqueue_slurm import grants, states

# JobArrayID, because JobID changes when an element starts. Free text goes last.
_FIELDS = (
    "JobArrayID:|,State:|,exit_code:|,BatchHost:|,StartTime:|,EndTime:|,PreemptTime:|,"
    "TimeLimit:|,TimeUsed:|,tres-alloc:|,Reason:"
)
_TIME = r"([\w/:-]*)\|"
_ROW = (
    r"(\d\S*?)\|([A-Z_]+)\|(\d{1,3}:\d{1,3}|\d{0,10})\|"
    # The state is of use even without the rest.
    rf"(?:([^|\s]*)\|{_TIME}{_TIME}{_TIME}(?:{_TIME}{_TIME}([^|\s]*)\|)?)?(.*)"
)
# Slurm's bill has stopped by then, however long the nodes take to clean up.
_WINDING_UP = ("COMPLETING", "STAGE_OUT")
# Seconds by which two of Slurm's times for one moment may differ.
_ROUNDING = 2
_NO_SUCH_PROGRAM = 127
# For a request that breaks a partition's limit: sinfo's field for that limit, and its unit.
_LIMITS = {
    "PartitionTimeLimit": ("%l", ""),
    "PartitionNodeLimit": ("%s", " nodes"),
}


def on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def statuses(numbers: Sequence[str], cluster: str) -> Dialogue[dict[str, Status]]:
    ours, found, elsewhere = set(numbers), {}, set()
    for job_id, word, *rest in _rows((yield _list_jobs(_only(cluster))), _ROW):
        if job_id.partition("_")[0] in ours:
            if word not in states.STATE_OF:
                raise CommandError(f"squeue shows job {job_id} in the unknown state {word}.")
            found[job_id] = _status(word, *rest)
            if word == "REVOKED":
                elsewhere.add(job_id)
    if stuck := {i: status for i, status in found.items() if status.state is JobState.STUCK}:
        found |= yield from _look_into(stuck, cluster)
    if elsewhere:
        found |= yield from _ask_siblings(elsewhere, cluster)
    return {f"{i};{cluster}" if cluster else i: status for i, status in found.items()}


def find(tag: str, clusters: str) -> Dialogue[list[str]]:
    if found := (yield from _find_on(tag, clusters)):
        return found
    # sbatch obeys these before any directive. They are those of the host that submits.
    result = yield Command(["printenv", "SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
    if result.returncode not in (0, 1, _NO_SUCH_PROGRAM):
        raise CommandError(result.message)
    named = re.findall(r"(?m)^[\w.,-]+$", result.stdout)
    return (yield from _find_on(tag, named[0])) if named else []


def _find_on(tag: str, clusters: str) -> Dialogue[list[str]]:
    command = _squeue(_only(clusters), "--Format=ArrayJobID:|,Cluster:|,Name:")
    # With that variable, squeue would answer for clusters that the ids then fail to name.
    result = yield replace(command, env={**command.env, "SLURM_CLUSTERS": None})
    ids: dict[str, str] = {}  # Siblings in a federation have one number, and are one job.
    for number, at, name in _rows(result, r"(\d+)\|([^|]*)\|(.*)"):
        if name.endswith(f"-{tag}"):
            ids.setdefault(number, f"{number};{at}" if clusters else number)
    return list(ids.values())


def _only(cluster: str) -> list[str]:
    # A federation's merged view leaves out, in silence, a cluster that does not answer.
    return on(cluster) or ["--local"]


def _list_jobs(where: Sequence[str]) -> Command:
    return _squeue(where, "--array", "--states=all", f"--Format={_FIELDS}")


def _squeue(where: Sequence[str], *flags: str) -> Command:
    # By user: with a list of ids, the controller sends every job of everybody.
    argv = ["squeue", *where, "--me", "--all", "--noheader", *flags]
    return Command(argv, env={"SQUEUE_*": None, **grants.IN_SECONDS})


def _rows(result: Result, pattern: str) -> list[tuple[str, ...]]:
    rows, noise = [], []
    for line in filter(None, map(str.strip, result.checked().stdout.splitlines())):
        if row := re.fullmatch(pattern, line, re.A):
            rows.append(row.groups(""))
        elif not line.startswith("CLUSTER: "):
            noise.append(line)
    # A banner beside good rows is harmless. A broken row, or noise alone, is not.
    if (noise and not rows) or any(re.match(r"\d\S*\|", line) for line in noise):
        raise result.unexpected()
    if not rows and "error" in result.stderr:
        raise CommandError(result.message)
    return rows


@functools.lru_cache(maxsize=256)  # The waiting rows of an array are all alike.
def _status(word: str, ending: str, host: str, *rest: str) -> Status:
    start, end, preempted_at, limit, used, resources, reason = rest
    status = states.status(word, ending, reason)
    is_over = status.state.ended or word in _WINDING_UP
    interruption = states.INTERRUPTION_OF.get(word)
    # In its grace time a job is still RUNNING, and if it exits by then, it is COMPLETED.
    if grants.moment(preempted_at) and not _was_resumed(start, end, limit, used, is_over):
        interruption = interruption or Interruption.PREEMPTED
    status = replace(
        status,
        node="" if host == "n/a" else host,
        expected_start=grants.moment(start) if word == "PENDING" else None,
        # While a job is suspended, its end has not yet been put off.
        deadline=grants.moment(end) if word == "RUNNING" else None,
        interruption=interruption,
    )
    # A job that is cancelled while it waits gets a start too, and shows what it asked for.
    if status.state is JobState.RUNNING or (is_over and status.node):
        return grants.with_grant(status, start, end if is_over else "", resources)
    return status


def _was_resumed(start: str, end: str, limit: str, used: str, is_over: bool) -> bool:
    """A job that was pre-empted by suspending it keeps its PreemptTime for good."""
    seconds = _seconds(used if is_over else limit)
    if seconds is None or not (start.isdigit() and end.isdigit()):
        return False
    # Time in suspension does not count as used. Only a grace time brings the end forward.
    span = int(end) - int(start)
    return span > seconds + _ROUNDING if is_over else span >= seconds - _ROUNDING


def _seconds(span: str) -> int | None:
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", span)
    if not match:
        return None
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _ask_siblings(job_ids: set[str], cluster: str) -> Dialogue[dict[str, Status]]:
    """The statuses of jobs that other clusters of the federation have started."""
    result = yield _list_jobs(["--clusters=all" if cluster else "--sibling"])
    # Some cluster may be down. A job that none of the rest shows stays as its origin has it.
    rows = (re.fullmatch(_ROW, line.strip(), re.A) for line in result.stdout.splitlines())
    found = {}
    for job_id, word, *rest in (row.groups("") for row in rows if row):
        if job_id in job_ids and word in states.STATE_OF:
            status = _status(word, *rest)
            if status.started_at or status.state.ended:
                found[job_id] = status
    return found


def _look_into(stuck: dict[str, Status], cluster: str) -> Dialogue[dict[str, Status]]:
    """Statuses that say more of jobs which seem unable ever to start."""
    fields = "JobArrayID:|,Partition:|,QOS:|,Reservation:|,SiblingsViable:"
    result = yield _squeue(_only(cluster), "--array", f"--Format={fields}")
    better: dict[str, Status] = {}
    limits: dict[tuple[str, str], str] = {}
    for job_id, choices in _rows(result, r"(\d\S*?)\|(.*)"):
        if job_id not in stuck:
            continue
        reason = stuck[job_id].reason
        word, partition = reason.partition(" ")[0], choices.partition("|")[0]
        # Where a job names several of any of these, the reason speaks of only one.
        if "," in choices and word != "DependencyNeverSatisfied":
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
