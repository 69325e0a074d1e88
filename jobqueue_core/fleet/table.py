"""A fleet's jobs, by key and by phase."""

from __future__ import annotations

import itertools
from collections import deque

from jobqueue_core.fleet.actions import Forget
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.states import LIVE, Event, Phase, next_phase
from jobqueue_core.fleet.usage import Usage, UsageTracker
from jobqueue_core.model import JobState

ENDED_JOBS_KEPT = 1000
# A job that has exited stays in the queue through the site's epilogue, and counts against a
# maximum: until a poll shows it gone, or for these seconds with no status hook and with one.
_LINGERS_UNSEEN, _LINGERS_AT_MOST = 2, 900
_PAST_THE_QUEUE = tuple(phase for phase in LIVE if phase is not Phase.QUEUED)
_MOST_UNSEEN = 1000


class JobTable:
    """Every job of a fleet, by key and by phase."""

    def __init__(self, policy: Policy, outbox: Outbox, usage: UsageTracker) -> None:
        self._outbox, self._usage = outbox, usage
        self._lingers_for = _LINGERS_AT_MOST if policy.can_poll else _LINGERS_UNSEEN
        self.live: dict[str, Job] = {}
        self.ended: deque[Job] = deque(maxlen=ENDED_JOBS_KEPT)
        self._by_phase: dict[Phase, dict[Job, None]] = {phase: {} for phase in LIVE}
        self.cancelled_unseen: deque[Job] = deque(maxlen=_MOST_UNSEEN)
        """Jobs that were cancelled as queued. They may have run, which the next poll can tell."""
        self.lingering: deque[Job] = deque()
        """Jobs that have ended, and that the batch scheduler may still list."""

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

    def usage(self, now: float, early: list[Job]) -> Usage:
        usage = self._usage.total([*self.in_phase(*_PAST_THE_QUEUE), *early], now)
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
        self._usage.ended(job, now)
        job.workers = ()
        if job.started_at is not None:
            self._drop_old_exits(now)
            if not (job.status and job.status.state.ended):
                self.lingering.append(job)
        elif job.outcome is JobState.CANCELLED:
            self.cancelled_unseen.append(job)
        job.submission.live -= 1
        if not job.submission.live:
            self._outbox.put(Forget(job.submission.tag, job.submission.size))

    def _drop_old_exits(self, now: float) -> None:
        while self.lingering and now - self.lingering[0].since >= self._lingers_for:
            self.lingering.popleft()
