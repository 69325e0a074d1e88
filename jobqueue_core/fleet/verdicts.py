"""Why a job ended that we did not ask to end."""

from __future__ import annotations

from dataclasses import dataclass

from jobqueue_core.fleet.actions import Cause
from jobqueue_core.fleet.job import Job
from jobqueue_core.model import Interruption, JobState

# A shell reports a death by signal N as this plus N.
_SIGNAL_EXIT_BASE = 128
_INTERRUPTED = {
    Interruption.PREEMPTED: "was pre-empted",
    Interruption.NODE_FAILED: "ended because its node failed",
}


@dataclass(frozen=True)
class Verdict:
    """How a job ended."""

    outcome: JobState
    words: str
    """They follow "Job 15" in a message."""
    conclusive: bool = False
    """Whether another job of the same kind is bound to end the same way."""
    cause: Cause = Cause.FAULT
    has_log: bool = True
    """False if it is known never to have run."""


def ended_by_signal(job: Job) -> bool:
    """Whether its script says that something outside it ended it."""
    return bool(job.signal) or (job.exit_code or 0) > _SIGNAL_EXIT_BASE


def judge(job: Job, *, past_deadline: bool) -> Verdict:
    state = job.status.state if job.status else None
    reason = job.status.reason if job.status and job.status.state.ended else ""
    code = job.known_exit_code
    because = _evidence(reason, job.signal, code)

    # First, since some schedulers pre-empt a job by cancelling it, or by shortening its time.
    if job.interruption:
        return Verdict(JobState.FAILED, _INTERRUPTED[job.interruption], cause=Cause.INTERRUPTION)
    if state is JobState.CANCELLED:
        words = f"was cancelled from outside{because}"
        return Verdict(JobState.CANCELLED, words, cause=Cause.INTERRUPTION)
    if state is JobState.TIMEOUT or past_deadline:
        return Verdict(JobState.TIMEOUT, "reached its time limit", cause=Cause.WALLTIME)
    # A status command may lag. A script that exited by itself knows better.
    exited_by_itself = job.exit_code is not None and not ended_by_signal(job)
    waits_again = job.started_at is not None and state in (JobState.PENDING, JobState.HELD)
    if waits_again and not exited_by_itself:
        return requeued(job, because)
    if reason:
        return Verdict(JobState.FAILED, f"ended{because}")
    # Schedulers that keep no history show a cancel only as a signal, or as a job that is gone.
    if job.signal or code is None:
        return Verdict(JobState.CANCELLED, f"was cancelled or killed from outside{because}")
    # A Dask worker also exits 0 when it gives up on its connection, or on a task it cannot load.
    if code == 0 and job.connected_at is not None and not job.retired:
        return Verdict(JobState.FAILED, "ended because its workers quit unasked")
    if code == 0:
        return Verdict(JobState.COMPLETED, "exited with code 0")
    return Verdict(JobState.FAILED, f"failed{because}")


def requeued(job: Job, because: str = "") -> Verdict:
    """Before its script has begun, that may be how the site reports a launch that failed."""
    has_begun = job.script_started or job.connected_at is not None
    cause = Cause.INTERRUPTION if has_begun else Cause.FAULT
    return Verdict(JobState.FAILED, f"was requeued by the scheduler{because}", cause=cause)


def unheard() -> Verdict:
    """For a job whose workers called while this process could not answer."""
    words = "could not reach this process, which was busy or stopped, and is replaced"
    return Verdict(JobState.FAILED, words, cause=Cause.INTERRUPTION)


def unexplained(job: Job) -> Verdict:
    """For one that a signal ended while the batch scheduler did not answer."""
    words = f"was ended{_evidence('', job.signal, job.exit_code)}, and the scheduler cannot say why"
    return Verdict(JobState.FAILED, words, cause=Cause.INTERRUPTION)


def unexplained_silence() -> Verdict:
    """For one that sent no worker while the batch scheduler did not answer."""
    words = "sent no worker within startup_timeout, and the scheduler cannot say whether it runs"
    return Verdict(JobState.FAILED, words, cause=Cause.INTERRUPTION)


def _evidence(reason: str, signal: str, code: int | None) -> str:
    """Such as " (OUT_OF_MEMORY, exit code 137)", or nothing."""
    details = []
    if reason:
        details.append(reason)
    if signal:
        details.append(f"SIG{signal}")
    if code:
        details.append(f"exit code {code}")
    return f" ({', '.join(details)})" if details else ""
