"""Every job and submission of a fleet, indexed by phase."""

from __future__ import annotations

import enum
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from jobqueue_core.fleet.actions import Action, Forget, Report
from jobqueue_core.fleet.policy import ENDED_JOBS_KEPT
from jobqueue_core.model import JobState, Status

# A job that has left still shows in the queue for a moment, and counts against a maximum.
_LINGER = 2


class Phase(enum.Enum):
    QUEUED = enum.auto()
    STARTING = enum.auto()
    """Runs, but no worker has connected."""
    WORKING = enum.auto()
    EXPIRING = enum.auto()
    """Still works, but its replacement is due."""
    DRAINING = enum.auto()
    LEAVING = enum.auto()
    """Its workers were dismissed, and it should exit by itself."""
    DYING = enum.auto()
    """Ended unasked. The next poll may say why."""
    CANCELLING = enum.auto()
    ENDED = enum.auto()


STAFFED = (Phase.WORKING, Phase.EXPIRING)
WANTED = (Phase.QUEUED, Phase.STARTING, *STAFFED)
LIVE = tuple(phase for phase in Phase if phase is not Phase.ENDED)


@dataclass(eq=False, slots=True)
class Submission:
    tag: str
    size: int
    at: float
    array_id: str | None = None
    live: int = 0
    backlog: list[Callable[[], None]] = field(default_factory=list)
    """News of its jobs that came before their ids did."""


@dataclass(eq=False, slots=True)
class Job:
    id: str
    submission: Submission
    index: int
    since: float
    """When it entered its phase."""
    phase: Phase = Phase.QUEUED
    started_at: float | None = None
    connected_at: float | None = None
    draining_at: float | None = None
    workers: tuple[str, ...] = ()
    retired: bool = False
    """Whether its last worker to go did so on purpose, as with ``--lifetime``."""
    short_since: float | None = None
    """Since when it has lacked some of its workers."""
    stagger: float = 0
    status: Status | None = None
    """The latest poll's answer, None if it left the job out."""
    sightings: int = 0
    """Polls in a row that gave this state."""
    start_marked: bool = False
    exit_code: int | None = None
    signal: str = ""
    cancel_attempts: int = 0
    outcome: JobState = JobState.CANCELLED
    reason: str = ""

    @property
    def key(self) -> str:
        """Names the job in marks, logs and worker names. Unlike the id, it is known beforehand."""
        return f"{self.submission.tag}-{self.index}"


class Roster:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.submissions: dict[str, Submission] = {}
        self.history: deque[Job] = deque(maxlen=ENDED_JOBS_KEPT)
        self.outbox: list[Action] = []
        self._by_phase: dict[Phase, dict[Job, None]] = {phase: {} for phase in LIVE}
        self._left_at: deque[float] = deque()
        self._seconds_of_ended = 0.0
        self._warned: set[str] = set()

    def having(self, *phases: Phase) -> list[Job]:
        return [job for phase in phases for job in self._by_phase[phase]]

    def everything(self) -> list[Job]:
        """Live and ended jobs, oldest first. Another thread may call it."""
        jobs = dict.fromkeys([*list(self.jobs.values()), *list(self.history)])
        return sorted(jobs, key=lambda job: (job.submission.at, job.index))

    def count(self, *phases: Phase) -> int:
        return sum(len(self._by_phase[phase]) for phase in phases)

    def occupancy(self, now: float) -> int:
        """How many of our jobs the scheduler may be showing."""
        self._drop_lingerers(now)
        return len(self.jobs) + len(self._left_at)

    def seconds_run(self, now: float) -> float:
        starts = (job.started_at for job in list(self.jobs.values()))
        return self._seconds_of_ended + sum(now - start for start in starts if start is not None)

    def add(self, job: Job) -> None:
        self.jobs[job.key] = job
        self.submissions[job.submission.tag] = job.submission
        self._by_phase[job.phase][job] = None
        job.submission.live += 1

    def move(self, job: Job, phase: Phase, now: float) -> None:
        del self._by_phase[job.phase][job]
        job.phase, job.since = phase, now
        if phase is not Phase.ENDED:
            self._by_phase[phase][job] = None
            return
        self.history.append(job)
        del self.jobs[job.key]
        job.workers = ()
        if job.started_at is not None:
            self._drop_lingerers(now)
            self._left_at.append(now)
            self._seconds_of_ended += now - job.started_at
        job.submission.live -= 1
        if not job.submission.live:
            del self.submissions[job.submission.tag]
            self.outbox.append(Forget(job.submission.tag, job.submission.size))

    def close_out(
        self, job: Job, outcome: JobState, reason: str, now: float, *, gone: bool
    ) -> None:
        """End a job. Unless it is known to be ``gone``, that takes a cancel."""
        job.outcome, job.reason = outcome, reason
        self.move(job, Phase.ENDED if gone else Phase.CANCELLING, now)

    def report(self, level: int, message: str, log_of: str | None = None) -> None:
        self.outbox.append(Report(level, message, log_of))

    def warn_once(self, topic: str, message: str, log_of: str | None = None) -> None:
        """Warn, unless we have since the last `all_clear` on this topic."""
        if topic not in self._warned:
            self._warned.add(topic)
            self.report(logging.WARNING, message, log_of)

    def all_clear(self, *topics: str) -> None:
        self._warned.difference_update(topics)

    def _drop_lingerers(self, now: float) -> None:
        while self._left_at and now - self._left_at[0] >= _LINGER:
            self._left_at.popleft()
