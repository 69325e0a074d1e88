"""What the rest of the core may read of a fleet. Snapshots never change, so any thread can."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from jobqueue_core.fleet.failures import StopReason
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.states import RETIRING, WANTED, Phase
from jobqueue_core.model import JobRecord, JobState

_NEW_FOR, _NEW_FRACTION = 2, 0.03
# A job that the site has not shortened gives a task at least this fraction of its walltime.
_NOT_SHORTENED = 0.7


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A fleet as a whole. It costs the same however many jobs there are."""

    target: int
    """Without the jobs that are also asked of a pool which is preferred."""
    started_jobs: int
    """Those that run, and count towards the target."""
    live_jobs: int
    known_jobs: int
    """Live ones, and those of the ended that are remembered."""
    wanted_jobs: int
    """How many it is submitting and keeping just now."""
    jobs_with_workers: int
    cancelling: int
    viable_jobs: int
    """How many jobs have workers, or may come to."""
    stop_reason: StopReason | None
    """Why some workers will not come."""
    stopped: bool
    """Whether nothing more is submitted until the next ``scale()``."""
    outage: str
    """What the user was told of an outage that is not over, if there is one."""
    warnings: tuple[str, ...]
    """The same for every trouble that is not over."""
    failed_searches: int
    """In a row, for a submission whose fate is unknown."""
    empty: bool
    """Whether there is no live job, and no submission that may have left one."""
    closing: bool
    closed: bool
    """Whether all that can be done to end the jobs has been done. `empty` says if it worked."""


class JobTime(NamedTuple):
    """Where a running job stands in its life, in seconds."""

    as_of: float = 0
    worked: float = 0
    """Since its first worker joined."""
    left: float = math.inf
    """Until its tasks are given up."""
    walltime: float = math.inf
    """Its pool's."""

    @property
    def is_new(self) -> bool:
        return self.worked <= max(_NEW_FOR, _NEW_FRACTION * self.walltime)

    def is_whole(self, seconds: float) -> bool:
        """Whether a task that has run for so long could not have had more of any such job."""
        return seconds >= max((1 - _NEW_FRACTION) * self.worked, _NOT_SHORTENED * self.walltime)


class WaitingJobs(NamedTuple):
    """The jobs that have no worker yet, for one and the same reason."""

    state: JobState
    reason: str
    jobs: int
    first_id: str
    expected_start: datetime | None
    """The earliest estimate for any of them."""


class JobSnapshot(NamedTuple):
    """One job. It is a tuple because a fleet may have to make 100,000 at once."""

    id: str
    key: str
    array_id: str | None
    state: JobState
    reason: str
    exit_code: int | None
    wanted: bool
    """Whether it is queued or running, and not on its way out."""
    workers: tuple[str, ...]
    submitted_at: float
    started_at: float | None
    draining_at: float | None
    deadline: float | None
    ended_at: float | None
    node: str
    expected_start: datetime | None

    def as_record(self, pool: str, log_path: Path) -> JobRecord:
        """As users see it in ``cluster.jobs``."""
        return JobRecord(
            id=self.id,
            state=self.state,
            reason=self.reason,
            exit_code=self.exit_code,
            pool=pool,
            workers=self.workers,
            log_path=log_path,
            submitted_at=datetime.fromtimestamp(self.submitted_at).astimezone(),
            started_at=_moment(self.started_at),
            draining_at=_moment(self.draining_at),
            deadline=_moment(self.deadline),
            ended_at=_moment(self.ended_at),
            node=self.node,
            expected_start=self.expected_start and self.expected_start.astimezone(),
        )


def snapshot_of(job: Job, walltime: float | None) -> JobSnapshot:
    state, reason = _state_and_reason(job)
    return JobSnapshot(
        id=job.id,
        key=job.key,
        array_id=job.submission.array_id,
        state=state,
        reason=reason,
        exit_code=job.known_exit_code,
        wanted=job.phase in WANTED,
        workers=job.workers,
        submitted_at=job.submission.at,
        started_at=job.started_at,
        draining_at=job.draining_at,
        deadline=job.deadline(walltime),
        ended_at=(job.stopped_at or job.since) if job.phase is Phase.ENDED else None,
        node=job.node,
        expected_start=_expected_start(job),
    )


def by_reason(queued: Iterable[Job], starting: Iterable[Job]) -> list[WaitingJobs]:
    """The largest group first. Neighbours in a long queue mostly have the same reason."""
    groups: dict[tuple[JobState, str], list[Job]] = {}
    for words, jobs in itertools.groupby(queued, _words_in_queue):
        groups.setdefault(words, []).extend(jobs)
    earliest = {words: _earliest_start(jobs) for words, jobs in groups.items()}
    for job in starting:
        groups.setdefault(_state_and_reason(job), []).append(job)
    found = [
        WaitingJobs(*words, len(jobs), jobs[0].id, earliest.get(words))
        for words, jobs in groups.items()
    ]
    return sorted(found, key=lambda each: -each.jobs)


def _words_in_queue(job: Job) -> tuple[JobState, str]:
    return (job.status.state, job.status.reason) if job.status else (JobState.PENDING, "")


def _earliest_start(queued: Iterable[Job]) -> datetime | None:
    estimates = [at for job in queued if job.status and (at := job.status.expected_start)]
    # Local times cannot be compared with those that have a zone, and converting them all is slow.
    kinds = [at for at in estimates if at.tzinfo], [at for at in estimates if not at.tzinfo]
    return min((min(kind).astimezone() for kind in kinds if kind), default=None)


def _expected_start(job: Job) -> datetime | None:
    return job.status.expected_start if job.status and job.phase is Phase.QUEUED else None


def _state_and_reason(job: Job) -> tuple[JobState, str]:
    """The public state: from the phase, and from the latest poll where that adds to it."""
    if job.phase in (Phase.ENDED, Phase.CANCELLING):
        return job.outcome, job.reason
    if job.phase in RETIRING:
        return JobState.DRAINING, job.reason
    state = JobState.PENDING if job.phase is Phase.QUEUED else JobState.RUNNING
    if job.status and (job.phase is Phase.QUEUED or job.status.state is state):
        return job.status.state, job.status.reason
    return state, ""


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds).astimezone()
