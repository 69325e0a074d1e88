"""Asks qstat, and reads its answers."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jobqueue_core import Command, CommandError, Dialogue, JobState, Result, Status

_STATES = {
    JobState.PENDING: "QWTM",
    JobState.HELD: "H",
    JobState.RUNNING: "RBSUE",
    JobState.COMPLETED: "FXC",
}
_STATE_OF = {letter: state for state, letters in _STATES.items() for letter in letters}
# With these comments, a subjob's other attributes are those of its array.
_SUBJOB_ENDINGS = {
    "Subjob finished": JobState.COMPLETED,
    "Subjob failed": JobState.FAILED,
    "Subjob terminated": JobState.CANCELLED,
}
_GONE = r"Unknown (Job Id|Array ID)|Job has finished|not configured to maintain job history"

Attributes = Mapping[str, Any]


def statuses(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    jobs = yield from _ask(job_ids)
    if ended := [job_id for job_id in job_ids if job_id not in jobs]:
        # Only for these: where history is off, -x hides running jobs too.
        jobs |= yield from _ask(ended, "-x")
    return read(jobs)


def read(jobs: Mapping[str, Attributes]) -> dict[str, Status]:
    found = {}
    for job_id, job in jobs.items():
        array = jobs.get(re.sub(r"\[\d+\]", "[]", job_id), job)
        # A hold shows on the array alone. Otherwise, its state says nothing of any one subjob.
        held = (job.get("job_state"), array.get("job_state")) == ("Q", "H")
        if "[]" not in job_id:
            found[job_id] = _status(array if held else job)
    return found


def from_text(result: Result) -> dict[str, Attributes]:
    """The jobs in the output of ``qstat -f``."""
    _, *blocks = re.split(r"(?m)^Job Id: *", result.stdout.replace("\n\t", ""))
    if not blocks and not re.search(_GONE, result.stderr):
        raise result.unexpected()
    _check(result)
    pairs = (block.partition("\n") for block in blocks)
    return {i.strip(): dict(re.findall(r"(?m)^ +(\S+) = (.*)$", body)) for i, _, body in pairs}


def _ask(job_ids: Sequence[str], *flags: str) -> Dialogue[dict[str, Attributes]]:
    # Without -E, some versions print only the first job.
    result = yield Command(["qstat", "-f", "-F", "json", "-E", "-t", *flags, *job_ids])
    if "usage" not in result.stderr:
        _check(result)
    try:
        answer = json.loads(result.stdout[result.stdout.index("{") :], strict=False)
        jobs = answer.get("Jobs", {})
        if "pbs_version" in answer and all(isinstance(job, dict) for job in jobs.values()):
            return dict(jobs)
    except (ValueError, AttributeError, RecursionError):
        pass
    # Old versions have no JSON, or break it over odd values of variables.
    return from_text((yield Command(["qstat", "-f", "-t", *flags, *job_ids])))


def _check(result: Result) -> None:
    """With the server down, qstat still prints an empty list."""
    lines = result.stderr.strip().splitlines()
    if result.returncode != 0 and not (lines and all(re.search(_GONE, line) for line in lines)):
        raise CommandError(result.message)


def _status(job: Attributes) -> Status:
    letter, comment = str(job.get("job_state")), str(job.get("comment", ""))
    if letter not in _STATE_OF:
        raise CommandError(f"qstat shows a job in the unknown state {letter}.")
    state, substate = _STATE_OF[letter], str(job.get("substate"))
    if (letter, substate) == ("M", "92"):  # It moved to another server, and has ended there.
        return Status(JobState.COMPLETED)
    if state is JobState.HELD:
        return Status(state, f"{comment or 'state H'} (see qrls)")
    if state is JobState.PENDING:
        if comment.startswith("Can Never Run"):
            return Status(JobState.STUCK, comment)
        return Status(state, comment if comment.startswith("Not Running") else "")
    if state is JobState.RUNNING:
        return Status(state, "suspended" if letter in "SU" else "")
    if comment in _SUBJOB_ENDINGS:
        return Status(_SUBJOB_ENDINGS[comment])
    written = str(job.get("Exit_status", job.get("exit_status")))
    code = int(written) if re.fullmatch(r"-?[0-9]{1,9}", written) else None
    ending = comment.rpartition(" and ")[2]
    if substate == "91":
        return Status(JobState.CANCELLED, ending, code)
    if code is not None and code < 0:  # PBS itself ended it.
        timeout = code == -29 or "walltime" in ending
        return Status(JobState.TIMEOUT if timeout else JobState.FAILED, ending or f"status {code}")
    return Status(JobState.FAILED if code else state, "", code)
