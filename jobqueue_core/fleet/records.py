"""What users see of a job."""

from __future__ import annotations

from datetime import datetime
from pathlib import Path

from jobqueue_core.fleet.roster import Job, Phase
from jobqueue_core.model import JobRecord, JobState


def record_of(job: Job, pool: str, log_path: Path, walltime: float | None) -> JobRecord:
    state, reason = _standing(job)
    exit_code = job.exit_code
    if exit_code is None and job.status and job.status.state.ended:
        exit_code = job.status.exit_code
    deadline = job.started_at + walltime if job.started_at is not None and walltime else None
    return JobRecord(
        id=job.id,
        state=state,
        reason=reason,
        exit_code=exit_code,
        pool=pool,
        workers=job.workers,
        log_path=log_path,
        submitted_at=datetime.fromtimestamp(job.submission.at).astimezone(),
        started_at=_moment(job.started_at),
        draining_at=_moment(job.draining_at),
        deadline=_moment(deadline),
        ended_at=_moment(job.since if job.phase is Phase.ENDED else None),
    )


def _standing(job: Job) -> tuple[JobState, str]:
    if job.phase in (Phase.ENDED, Phase.CANCELLING):
        return job.outcome, job.reason
    if job.phase in (Phase.DRAINING, Phase.LEAVING):
        return JobState.DRAINING, job.reason
    state = JobState.PENDING if job.phase is Phase.QUEUED else JobState.RUNNING
    if job.status and (job.phase is Phase.QUEUED or job.status.state is state):
        return job.status.state, job.status.reason
    return state, ""


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds).astimezone()
