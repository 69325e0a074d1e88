"""Asks squeue, and reads its answers."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from jobqueue_core import Command, CommandError, Dialogue, JobState, Result, Status

_STATES = {
    # A job is REVOKED here while another cluster of the federation has it.
    JobState.PENDING: "PENDING CONFIGURING EXPEDITING REQUEUED REQUEUE_FED REVOKED",
    JobState.HELD: "REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT",
    JobState.RUNNING: "RUNNING RESIZING SIGNALING SUSPENDED STOPPED COMPLETING STAGE_OUT",
    JobState.COMPLETED: "COMPLETED",
    JobState.TIMEOUT: "TIMEOUT",
    JobState.CANCELLED: "CANCELLED",
    JobState.FAILED: "FAILED OUT_OF_MEMORY NODE_FAIL BOOT_FAIL DEADLINE PREEMPTED",
}
_STATE_OF = {word: state for state, words in _STATES.items() for word in words.split()}

# Not InvalidAccount, which Slurm also says while it cannot load the list of accounts.
_HOPELESS = {
    "PartitionTimeLimit": "the walltime is longer than the partition allows",
    "PartitionNodeLimit": "the partition cannot give that many nodes",
    "PartitionConfig": "the partition lacks the cores or memory asked for, or is closed to you",
    "MaxMemPerLimit": "the partition does not allow that much memory",
    "BadConstraints": "no node meets the request",
    "DependencyNeverSatisfied": "a job that it depends on has failed",
    "InvalidQOS": "the QOS is not valid",
    r"(QOS|Assoc)(Max\w+Per(Job|Node)|Min)\w*": "one job's request breaks a QOS or account limit",
}


def on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def statuses(numbers: Sequence[str], cluster: str) -> Dialogue[dict[str, Status]]:
    # JobArrayID, because JobID changes when an element starts. Free text goes last.
    fields = "JobArrayID:|,State:|,exit_code:|,Reason:"
    result = yield _squeue(cluster, "--array", "--states=all", f"--Format={fields}")
    rows = _rows(result, r"(\d\S*?)\|([A-Z_]+)\|(\d{1,3}:\d{1,3}|\d{0,10})\|(.*)")
    ours, found = set(numbers), {}
    for job_id, word, code, reason in rows:
        if job_id.partition("_")[0] in ours:
            if word not in _STATE_OF:
                raise CommandError(f"squeue shows job {job_id} in the unknown state {word}.")
            found[job_id] = _status(word, code, reason)
    if stuck := {job_id for job_id, status in found.items() if status.state is JobState.STUCK}:
        # Of several partitions, the reason speaks only of the last one tried.
        result = yield _squeue(cluster, "--array", "--Format=JobArrayID:|,Partition:")
        for job_id, partitions in _rows(result, r"(\d\S*?)\|(.*)"):
            if job_id in stuck and "," in partitions:
                found[job_id] = Status(JobState.PENDING, found[job_id].reason)
    return {f"{i};{cluster}" if cluster else i: status for i, status in found.items()}


def find(tag: str, clusters: str) -> Dialogue[list[str]]:
    result = yield _squeue(clusters, "--Format=ArrayJobID:|,Cluster:|,Name:")
    rows = _rows(result, r"(\d+)\|([^|]*)\|(.*)")
    ids = (f"{n};{at}" if clusters else n for n, at, name in rows if name.endswith(f"-{tag}"))
    return list(dict.fromkeys(ids))


def _squeue(cluster: str, *flags: str) -> Command:
    # By user: with a list of ids, the controller sends every job of everybody.
    argv = ["squeue", *on(cluster), "--me", "--all", "--noheader", *flags]
    return Command(argv, env={"SQUEUE_*": None})


def _rows(result: Result, pattern: str) -> list[tuple[str, ...]]:
    rows, noise = [], []
    for line in filter(None, map(str.strip, result.checked().stdout.splitlines())):
        if row := re.fullmatch(pattern, line, re.A):
            rows.append(row.groups())
        else:
            noise.append(line)
    # A banner beside good rows is harmless. A broken row, or noise alone, is not.
    if (noise and not rows) or any(re.match(r"\d\S*\|", line) for line in noise):
        raise result.unexpected()
    if not rows and "error" in result.stderr:
        raise CommandError(result.message)
    return rows


@functools.lru_cache(maxsize=256)  # The rows of an array are all alike.
def _status(word: str, ending: str, reason: str) -> Status:
    state = _STATE_OF[word]
    reason = "" if reason in ("None", "NonZeroExitCode") else reason
    if state.ended:
        code, signal = _code_and_signal(ending)
        if state is JobState.FAILED and word != "FAILED":
            reason = word
        elif reason.startswith(("JobLaunchFailure", "RaisedSignal")) and signal:
            # Slurm's own error numbers pass for high signals.
            reason = f"killed by signal {signal}" if signal < 32 else "JobLaunchFailure"
        return Status(state, reason, code if not signal else 128 + signal if signal < 32 else None)
    if state is JobState.RUNNING:
        return Status(state, "" if word == "RUNNING" else word.lower())
    if re.search(r"JobHeld|requeued[ _]held|Hold", reason) or state is JobState.HELD:
        return Status(JobState.HELD, f"{reason or word} (see scontrol release)")
    for pattern, meaning in _HOPELESS.items():
        if re.fullmatch(pattern, reason):
            return Status(JobState.STUCK, f"{reason} ({meaning})")
    return Status(state, "on another cluster" if word == "REVOKED" else reason)


def _code_and_signal(ending: str) -> tuple[int | None, int]:
    """From 23.02 on, squeue prints ``3:0`` or nothing. Before, it printed a raw wait status."""
    code, colon, signal = ending.partition(":")
    if colon:
        return int(code), int(signal)
    return (int(code) >> 8, int(code) & 0x7F) if code else (None, 0)
