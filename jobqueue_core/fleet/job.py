"""What a fleet knows of each job and submission."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from jobqueue_core.fleet.actions import Cause
from jobqueue_core.fleet.states import Phase
from jobqueue_core.model import Interruption, JobState, Status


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
    seconds_unheard: float = 0
    """Of its start, for which this process was stalled."""
    connected_at: float | None = None
    cores: int | None = None
    gpus: int | None = None
    """What it was granted in all, once that is known."""
    held_from: float = math.inf
    """Its start by the batch scheduler, which comes before the site's prologue."""
    alive_at: float = -math.inf
    """The last sign that it runs, other than its present workers."""
    stopped_at: float | None = None
    seconds_held: float | None = None
    """From its start to its end, by the batch scheduler."""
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
    resumed_at: float = -math.inf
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
