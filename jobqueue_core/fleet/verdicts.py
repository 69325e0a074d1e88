"""Why a job ended that we did not ask to end."""

from __future__ import annotations

import enum

from jobqueue_core.fleet.roster import Job
from jobqueue_core.model import JobState


class Verdict(enum.Enum):
    FINISHED = JobState.COMPLETED
    TIMED_OUT = JobState.TIMEOUT
    CANCELLED = JobState.CANCELLED
    FAILED = JobState.FAILED


def judge(job: Job, *, past_deadline: bool) -> tuple[Verdict, str]:
    """The verdict, and words that follow "Job 15"."""
    state = job.status.state if job.status else None
    reason = job.status.reason if job.status and job.status.state.ended else ""
    code = job.exit_code
    if code is None and job.status and job.status.state.ended:
        code = job.status.exit_code
    details = [reason, f"SIG{job.signal}" * bool(job.signal), f"exit code {code}" * bool(code)]
    because = f" ({', '.join(filter(None, details))})" if any(details) else ""

    if state is JobState.CANCELLED:
        return Verdict.CANCELLED, f"was cancelled from outside{because}"
    if state is JobState.TIMEOUT or past_deadline:
        return Verdict.TIMED_OUT, "reached its time limit"
    if job.started_at is not None and state in (JobState.PENDING, JobState.HELD):
        return Verdict.FAILED, f"was requeued by the scheduler{because}"
    if reason:
        return Verdict.FAILED, f"ended{because}"
    # Schedulers that keep no history show a cancel only as a signal, or as a job that is gone.
    if job.signal or code is None:
        return Verdict.CANCELLED, f"was cancelled or killed from outside{because}"
    # A Dask worker also exits 0 when it gives up on its connection, or on a task it cannot load.
    if code == 0 and job.connected_at is not None and not job.retired:
        return Verdict.FAILED, "ended because its workers quit unasked"
    if code == 0:
        return Verdict.FINISHED, "exited with code 0"
    return Verdict.FAILED, f"failed{because}"
