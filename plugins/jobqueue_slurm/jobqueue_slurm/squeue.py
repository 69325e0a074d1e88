"""Asks squeue, and reads its answers."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from jobqueue_core import Command, CommandError, Dialogue, JobState, Result, Status

_STATES = {
    JobState.PENDING: "PENDING CONFIGURING REQUEUED REQUEUE_FED",
    JobState.HELD: "REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT",
    JobState.RUNNING: "RUNNING RESIZING SIGNALING SUSPENDED STOPPED COMPLETING STAGE_OUT",
    JobState.COMPLETED: "COMPLETED",
    JobState.TIMEOUT: "TIMEOUT",
    JobState.CANCELLED: "CANCELLED",
    JobState.FAILED: "FAILED OUT_OF_MEMORY NODE_FAIL BOOT_FAIL DEADLINE PREEMPTED REVOKED",
}
_STATE_OF = {word: state for state, words in _STATES.items() for word in words.split()}

_HOPELESS = {
    "PartitionTimeLimit": "the walltime is longer than the partition allows",
    "PartitionNodeLimit": "the partition cannot give that many nodes",
    "PartitionConfig": "no node of the partition has the cores or memory asked for",
    "BadConstraints": "no node meets the request",
    "DependencyNeverSatisfied": "a job that it depends on has failed",
    "InvalidAccount": "the account is not valid",
    "InvalidQOS": "the QOS is not valid",
    r"(QOS|Assoc)(Max\w+Per(Job|Node)|Min)\w*": "one job's request breaks a QOS or account limit",
}


def on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def statuses(numbers: Sequence[str], cluster: str) -> Dialogue[dict[str, Status]]:
    # JobArrayID, because JobID changes when an element starts. Free text goes last.
    fields = "JobArrayID:|,State:|,exit_code:|,Reason:"
    result = yield _squeue(cluster, "--array", "--states=all", f"--Format={fields}")
    ours, found = set(numbers), {}
    for _, (job_id, word, code, reason) in _rows(result, r"(\d\S*)\|([A-Z_]+)\|(\d{1,10})\|(.*)"):
        if job_id.partition("_")[0] in ours:
            if word not in _STATE_OF:
                raise CommandError(f"squeue shows job {job_id} in the unknown state {word}.")
            found[f"{job_id};{cluster}" if cluster else job_id] = _status(word, int(code), reason)
    return found


def find(tag: str, clusters: str) -> Dialogue[list[str]]:
    result = yield _squeue(clusters, "--Format=ArrayJobID:|,Name:")
    rows = _rows(result, r"(\d+)\|(.*)")
    ids = (f"{n};{on}" if on else n for on, (n, name) in rows if name.endswith(f"-{tag}"))
    return list(dict.fromkeys(ids))


def _squeue(cluster: str, *flags: str) -> Command:
    # By user: with a list of ids, the controller sends every job of everybody.
    argv = ["squeue", *on(cluster), "--me", "--all", "--noheader", *flags]
    return Command(argv, env={"SQUEUE_*": None})


def _rows(result: Result, pattern: str) -> list[tuple[str, tuple[str, ...]]]:
    """Each row's fields, with the cluster under whose heading it stands."""
    rows, cluster, noise = [], "", []
    for line in filter(None, map(str.strip, result.checked().stdout.splitlines())):
        if row := re.fullmatch(pattern, line, re.A):
            rows.append((cluster, row.groups()))
        elif line.startswith("CLUSTER: "):
            cluster = line.removeprefix("CLUSTER: ")
        else:
            noise.append(line)
    # A banner beside good rows is harmless. A broken row, or noise alone, is not.
    if (noise and not rows) or any(re.match(r"\d\S*\|", line) for line in noise):
        raise CommandError(f"Unexpected output. {result.message}")
    if not rows and "error" in result.stderr:
        raise CommandError(result.message)
    return rows


@functools.lru_cache(maxsize=256)  # The rows of an array are all alike.
def _status(word: str, wait_status: int, reason: str) -> Status:
    state = _STATE_OF[word]
    reason = "" if reason in ("None", "NonZeroExitCode") else reason
    if state.ended:
        signal = wait_status & 0x7F
        if state is JobState.FAILED and word != "FAILED":
            reason = word
        elif reason.startswith(("JobLaunchFailure", "RaisedSignal")) and 0 < signal < 32:
            reason = f"killed by signal {signal}"
        code = wait_status >> 8 if not signal else 128 + signal if signal < 32 else None
        return Status(state, reason, code)
    if state is JobState.RUNNING:
        return Status(state, "" if word == "RUNNING" else word.lower())
    if re.search(r"JobHeld|requeued[ _]held|Hold", reason) or state is JobState.HELD:
        return Status(JobState.HELD, f"{reason or word} (see scontrol release)")
    for pattern, meaning in _HOPELESS.items():
        if re.fullmatch(pattern, reason):
            return Status(JobState.STUCK, f"{reason} ({meaning})")
    return Status(state, reason)
