"""What a fleet knows of each job and submission."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from jobqueue_core.fleet.actions import Cause, Forget
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.states import LIVE, Event, Phase, next_phase
from jobqueue_core.model import Interruption, JobState, Status

ENDED_JOBS_KEPT = 1000
# A job that has exited stays in the queue through the site's epilogue, and counts against a
# maximum: until a poll shows it gone, or for these seconds with no status hook and with one.
_LINGERS_UNSEEN, _LINGERS_AT_MOST = 2, 900
_PAST_THE_QUEUE = tuple(phase for phase in LIVE if phase is not Phase.QUEUED)


@dataclass(eq=False, slots=True)
class Submission:
    """One submit command: a plain job, or an array."""

    tag: str
    size: int
    at: float
    excluded_nodes: tuple[str, ...] = ()
    walltime: int | None = None
    """Set if the budget made it ask for less than the pool's."""
    array_id: str | None = None
    listed: bool = False
    """Whether a poll has ever shown one of its jobs."""
    live: int = 0
    """How many of its jobs have not ended."""
    backlog: list[Callable[[], None]] = field(default_factory=list)
    """News of its jobs that came before their ids did."""


@dataclass(eq=False, slots=True)
class Job:
    """One batch job. Only `JobTable.apply` changes its phase."""

    id: str
    submission: Submission
    index: int
    since: float
    """When it entered its phase."""
    phase: Phase = Phase.QUEUED
    started_at: float | None = None
    waited_at: float = -math.inf
    """When the latest poll was sent that showed it in the queue."""
    clock_offset: float | None = None
    """What to add to the batch scheduler's times for it, once a poll has given any."""
    start_heard_at: float | None = None
    """When we learned that it had started. A poll from before then is out of date."""
    connected_at: float | None = None
    replacement_due: bool = False
    """Whether it has been `EXPIRING`, and so has been counted as lost already."""
    draining_at: float | None = None
    drain_cause: Cause = Cause.SURPLUS
    node: str = ""
    reported_deadline: float | None = None
    """The latest that a poll gave, on our clock."""
    notice_at: float | None = None
    """When we heard that it must leave sooner than planned."""
    warned: bool = False
    """Whether it was told to leave, by a signal or by being pre-empted."""
    interruption: Interruption | None = None
    """A pre-emption or a node's failure, once any poll has shown it."""
    suspended_since: float | None = None
    unresponsive_since: float | None = None
    history_asks: int = 0
    workers: tuple[str, ...] = ()
    retired: bool = False
    """Whether its last worker to go did so on purpose, as with ``--lifetime``."""
    short_since: float | None = None
    """Since when it has lacked some of its workers."""
    stagger: float = 0
    """From 0 to 1: how much of ``drain_stagger`` it leaves early."""
    status: Status | None = None
    """The latest poll's answer, None if it left the job out."""
    sightings: int = 0
    """Polls in a row that gave this state."""
    script_started: bool = False
    """Whether its script has left a start file. A second one means that it was requeued."""
    exit_code: int | None = None
    signal: str = ""
    cancel_attempts: int = 0
    outcome: JobState = JobState.CANCELLED
    reason: str = ""

    @property
    def key(self) -> str:
        """Names the job in files and worker names. Unlike the id, it is known beforehand."""
        return f"{self.submission.tag}-{self.index}"

    @property
    def poll_id(self) -> str:
        """The id to ask the batch scheduler about. An array is asked about as a whole."""
        return self.submission.array_id or self.id

    @property
    def known_exit_code(self) -> int | None:
        """The script's own word, or else the batch scheduler's."""
        if self.exit_code is None and self.status and self.status.state.ended:
            return self.status.exit_code
        return self.exit_code

    def deadline(self, walltime: float | None) -> float | None:
        """What the batch scheduler says, or else what we work out."""
        if self.started_at is None:
            return None
        walltime = self.submission.walltime or walltime
        return self.reported_deadline or (self.started_at + walltime if walltime else None)


@dataclass
class Usage:
    """Totals over jobs, for the report."""

    submitted: int = 0
    started: int = 0
    failed: int = 0
    seconds_queued: float = 0
    seconds_run: float = 0
    longest_wait: float = 0
    longest_run: float = 0

    def add(self, job: Job, now: float) -> None:
        start = now if job.started_at is None else job.started_at
        self.submitted += 1
        self.seconds_queued += start - job.submission.at
        self.longest_wait = max(self.longest_wait, start - job.submission.at)
        if job.started_at is not None:
            self.started += 1
            self.seconds_run += now - start
            self.longest_run = max(self.longest_run, now - start)
        if job.outcome is JobState.FAILED:
            self.failed += 1


class JobTable:
    """Every job of a fleet, by key and by phase."""

    def __init__(self, outbox: Outbox, *, can_poll: bool) -> None:
        self._outbox = outbox
        self._lingers_for = _LINGERS_AT_MOST if can_poll else _LINGERS_UNSEEN
        self.live: dict[str, Job] = {}
        self.ended: deque[Job] = deque(maxlen=ENDED_JOBS_KEPT)
        self._by_phase: dict[Phase, dict[Job, None]] = {phase: {} for phase in LIVE}
        self.lingering: deque[Job] = deque()
        """Jobs that have ended, and that the batch scheduler may still list."""
        self._usage_of_ended = Usage()

    def in_phase(self, *phases: Phase) -> list[Job]:
        """Phase by phase, each in the order in which its jobs entered it."""
        return [job for phase in phases for job in self._by_phase[phase]]

    def count(self, *phases: Phase) -> int:
        return sum(len(self._by_phase[phase]) for phase in phases)

    def listed(self, now: float) -> int:
        """How many of our jobs the batch scheduler may be showing."""
        self._drop_old_exits(now)
        return len(self.live) + len(self.lingering)

    def running(self) -> list[Job]:
        """The live jobs that have started."""
        return [job for job in self.in_phase(*_PAST_THE_QUEUE) if job.started_at is not None]

    def seconds_run(self, now: float) -> float:
        starts = (job.started_at for job in self.running())
        ended = self._usage_of_ended.seconds_run
        return ended + sum(now - start for start in starts if start is not None)

    def usage(self, now: float) -> Usage:
        usage = replace(self._usage_of_ended)
        for job in self.in_phase(*_PAST_THE_QUEUE):
            usage.add(job, now)
        # Apart, since there may be 100,000.
        waits = [now - job.submission.at for job in self._by_phase[Phase.QUEUED]]
        usage.submitted += len(waits)
        usage.seconds_queued += sum(waits)
        usage.longest_wait = max([usage.longest_wait, *waits])
        return usage

    def most_telling(self, count: int) -> list[Job]:
        """Those that run, then the first in the queue, then the last to end."""
        live = (job for phase in (*_PAST_THE_QUEUE, Phase.QUEUED) for job in self._by_phase[phase])
        return list(itertools.islice(itertools.chain(live, reversed(self.ended)), count))

    def add(self, job: Job) -> None:
        self.live[job.key] = job
        self._by_phase[job.phase][job] = None
        job.submission.live += 1

    def apply(self, job: Job, event: Event, now: float) -> None:
        """Move a job to the phase that the table of transitions gives for this event."""
        phase = next_phase(job.phase, event)
        del self._by_phase[job.phase][job]
        job.phase, job.since = phase, now
        if phase is Phase.ENDED:
            self._move_to_ended(job, now)
        else:
            self._by_phase[phase][job] = None

    def give_up(self, job: Job, outcome: JobState, reason: str, now: float) -> None:
        """Have a job cancelled, since it may still be in the queue."""
        job.outcome, job.reason = outcome, reason
        self.apply(job, Event.GIVEN_UP, now)

    def end(self, job: Job, outcome: JobState, reason: str, now: float, *, gone: bool) -> None:
        """End a job. Unless it is known to be ``gone``, that takes a cancel."""
        job.outcome, job.reason = outcome, reason
        self.apply(job, Event.GONE if gone else Event.GIVEN_UP, now)

    def _move_to_ended(self, job: Job, now: float) -> None:
        self.ended.append(job)
        del self.live[job.key]
        job.workers = ()
        self._usage_of_ended.add(job, now)
        if job.started_at is not None:
            self._drop_old_exits(now)
            if not (job.status and job.status.state.ended):
                self.lingering.append(job)
        job.submission.live -= 1
        if not job.submission.live:
            self._outbox.put(Forget(job.submission.tag, job.submission.size))

    def _drop_old_exits(self, now: float) -> None:
        while self.lingering and now - self.lingering[0].since >= self._lingers_for:
            self.lingering.popleft()
