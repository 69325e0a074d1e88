"""Asks qstat, and reads its answers."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from jobqueue_core import Command, CommandError, Dialogue, Interruption, JobState, Result, Status
from jobqueue_pbs import grants, times
from jobqueue_pbs.grants import Attributes, resource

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
# The exit status of the last run, which a job keeps while it waits for the next.
_INTERRUPTIONS = {
    "-4": Interruption.NODE_FAILED,  # The node restarted.
    "-11": Interruption.PREEMPTED,  # Requeued by the scheduler, or by qrerun.
    "-14": Interruption.NODE_FAILED,  # One of the job's other nodes was lost.
    "-20": Interruption.NODE_FAILED,  # Its first node was lost.
}
# "Can Never Run" is only about the site as it is now: a file system comes back, and a cloud
# boots a node. With these words the fault is in the job itself, so it cannot pass.
_MALFORMED = (
    r"Can Never Run: .*(Invalid Job/Resv|Bad requested resource data|invalid placement spec)"
)
_BEING_REQUEUED = "60"  # A substate.
_GONE = r"Unknown (Job Id|Array ID)|Job has finished|not configured to maintain job history"
# Torque's wordings are among these.
OUTAGE = (
    r"(?i)(cannot|couldn't|could not) connect|Connection (refused|timed out)|"
    r"End of File|Communication failure|Premature end of message|Server shutting down|"
    r"No free connections|connection table full|too busy"
)


def statuses(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    jobs, now = yield from _ask(job_ids)
    if ended := [job_id for job_id in job_ids if job_id not in jobs]:
        # Only for these: where history is off, -x hides running jobs too.
        history, _ = yield from _ask(ended, "-x")
        jobs |= history
    found = read(jobs)
    started = that_started(jobs, found)
    granted = yield from grants.on_pbs(started)
    for job_id, status in found.items():
        job = jobs[job_id]
        status = replace(status, interruption=_interruption(job, status.state))
        if status.state is JobState.PENDING:
            status = replace(status, expected_start=_expected_start(job, _array_of(job_id, jobs)))
        elif job.get("job_state") == "R" and not status.interruption:
            status = replace(status, deadline=_deadline(job, now))
        if job_id in started:
            cores, gpus = granted.get(job_id, grants.Grant())
            start, end = times.moment(job.get("stime")), _end(job) if status.state.ended else None
            status = replace(status, started_at=start, ended_at=end, cores=cores, gpus=gpus)
        found[job_id] = status
    return found


def that_started(
    jobs: Mapping[str, Attributes], found: Mapping[str, Status]
) -> dict[str, Attributes]:
    """Those that hold nodes, or did. A subjob without any shows the times of its array."""
    waiting = (JobState.PENDING, JobState.HELD, JobState.STUCK)
    return {
        i: jobs[i] for i, status in found.items() if status.node and status.state not in waiting
    }


def as_asked(jobs: Mapping[str, Attributes], job_ids: Sequence[str]) -> dict[str, Attributes]:
    """qstat may spell the server's name otherwise than qsub did. The job would then seem gone."""
    servers = {re.split(r"[\[.]", i)[0]: "".join(i.partition(".")[1:]) for i in job_ids}
    renamed = {}
    for job_id, job in jobs.items():
        server = None if job_id in job_ids else servers.get(re.split(r"[\[.]", job_id)[0])
        renamed[job_id if server is None else job_id.partition(".")[0] + server] = job
    return renamed


def read(jobs: Mapping[str, Attributes]) -> dict[str, Status]:
    """What PBS and Torque say alike: each job's state, reason, exit code and node."""
    found = {}
    for job_id, job in jobs.items():
        array = _array_of(job_id, jobs)
        # A hold shows on the array alone. Otherwise, its state says nothing of any one subjob.
        held = (job.get("job_state"), array.get("job_state")) == ("Q", "H")
        if "[]" not in job_id:
            found[job_id] = replace(_status(array if held else job), node=_node(job))
    return found


def from_text(result: Result) -> dict[str, Attributes]:
    """The jobs in the output of ``qstat -f``."""
    _, *blocks = re.split(r"(?m)^Job Id: *", result.stdout.replace("\n\t", ""))
    if not blocks and not re.search(_GONE, result.stderr):
        raise result.unexpected()
    _check(result)
    pairs = (block.partition("\n") for block in blocks)
    return {i.strip(): dict(re.findall(r"(?m)^ +(\S+) = (.*)$", body)) for i, _, body in pairs}


def _ask(
    job_ids: Sequence[str], *flags: str
) -> Dialogue[tuple[dict[str, Attributes], datetime | None]]:
    """The jobs, and the time of the answer if qstat gives it."""
    # Without -E, some versions print only the first job.
    argv = ["qstat", "-f", "-F", "json", "-E", "-t", *flags, *job_ids]
    result = yield Command(argv, env=times.IN_UTC)
    if "usage" not in result.stderr:
        _check(result)
    try:
        answer = json.loads(result.stdout[result.stdout.index("{") :], strict=False)
        jobs = answer.get("Jobs", {})
        # Ids are left out in silence only beside one that is listed.
        is_answer = "pbs_version" in answer and (jobs or re.search(_GONE, result.stderr))
        if is_answer and all(isinstance(job, dict) for job in jobs.values()):
            return as_asked(jobs, job_ids), times.moment(answer.get("timestamp"))
    except (ValueError, AttributeError, RecursionError):
        pass
    # Old versions have no JSON, or break it over odd values of variables.
    result = yield Command(["qstat", "-f", "-t", *flags, *job_ids], env=times.IN_UTC)
    return as_asked(from_text(result), job_ids), None


def _check(result: Result) -> None:
    """With the server down, qstat still prints an empty list."""
    lines = result.stderr.strip().splitlines()
    are_gone = lines and all(re.search(_GONE, line) for line in lines) and not result.cut_short
    if (result.returncode != 0 and not are_gone) or re.search(OUTAGE, result.stderr):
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
        if re.match(_MALFORMED, comment):
            return Status(JobState.STUCK, comment)
        return Status(state, comment if comment.startswith(("Not Running", "Can Never")) else "")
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


def _array_of(job_id: str, jobs: Mapping[str, Attributes]) -> Attributes:
    """A subjob's array. Any other job stands for itself."""
    return jobs.get(re.sub(r"\[\d+\]", "[]", job_id), jobs[job_id])


def _node(job: Attributes) -> str:
    """The script runs on the first host of a list such as ``node1/0*4+node2/0*4``."""
    first = re.match(r"([\w.-]+)(:\d+)?/", str(job.get("exec_host")))
    return first[1] if first else ""


def _interruption(job: Attributes, state: JobState) -> Interruption | None:
    # Pre-emption by deletion is a qdel in the scheduler's name. It shows in the grace time too.
    if "terminated by Scheduler@" in str(job.get("comment")):
        return Interruption.PREEMPTED
    if job.get("job_state") in ("S", "U"):
        return Interruption.SUSPENDED
    if state is JobState.RUNNING:
        return Interruption.PREEMPTED if str(job.get("substate")) == _BEING_REQUEUED else None
    if state is JobState.CANCELLED:
        return None  # Whatever befell its last run, somebody has deleted it since.
    return _INTERRUPTIONS.get(str(job.get("Exit_status")))


def _expected_start(job: Attributes, array: Attributes) -> datetime | None:
    if job.get("job_state") == "W":
        return times.moment(job.get("Execution_Time"))
    # An array has one estimate, which is for the next of its subjobs.
    estimate = resource(job, "estimated", "start_time")
    return times.moment(estimate or resource(array, "estimated", "start_time"))


def _deadline(job: Attributes, now: datetime | None) -> datetime | None:
    start = times.moment(job.get("stime"))
    limit = times.duration(resource(job, "Resource_List", "walltime"))
    if not (start and limit):
        return None
    used = times.duration(resource(job, "resources_used", "walltime"))
    # The time of the answer is by this host's clock. That of the last change is by the server's.
    for moment in filter(None, (now, times.moment(job.get("mtime")))):
        if deadline := times.deadline(start, limit, elapsed=moment - start, used=used):
            return deadline
    return None


def _end(job: Attributes) -> datetime | None:
    if end := times.moment(job.get("obittime")):
        return end
    # Older versions have no obittime.
    start = times.moment(job.get("stime"))
    used = times.duration(resource(job, "resources_used", "walltime"))
    return times.after(start, used) if start and used is not None else None
