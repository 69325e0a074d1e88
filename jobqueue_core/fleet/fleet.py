"""Holds the number of jobs at its target."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence

from jobqueue_core.fleet.actions import (
    Accepted,
    Action,
    Dismiss,
    Drain,
    Rejected,
    Request,
    Submit,
)
from jobqueue_core.fleet.disposal import Disposal
from jobqueue_core.fleet.health import Health
from jobqueue_core.fleet.intake import Intake
from jobqueue_core.fleet.lifecycle import Lifecycle
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.polling import Polling
from jobqueue_core.fleet.roster import STAFFED, Job, Phase, Roster
from jobqueue_core.fleet.timetable import Timetable
from jobqueue_core.fleet.verdicts import Verdict
from jobqueue_core.model import JobState, Status

# A dying job keeps its place until we know whether to replace it.
_COUNTED = (Phase.QUEUED, Phase.STARTING, Phase.WORKING, Phase.DYING)
_REVIEW_INTERVAL = 0.25
_FORGOTTEN = 600
_HAND_OVER = 600
_NO_SUCCESSOR = (
    "is at its walltime, and no second job is allowed to take its results, so they will be "
    "computed again. Allow two jobs, or raise walltime=."
)


class Fleet:
    """Call the event methods as things happen, and carry out what `decide` returns."""

    def __init__(self, name: str, policy: Policy) -> None:
        self.policy = policy
        self.roster = roster = Roster()
        self.health = Health(roster)
        self.target = 0
        self._timetable = Timetable(policy)
        self._intake = Intake(name, policy, roster, self.health)
        self._lifecycle = Lifecycle(policy, roster, self.health, self._timetable, self._lost)
        self._disposal = Disposal(policy, roster)
        self._polling = Polling(policy, roster)
        self._ceiling: float = math.inf
        self._leave_first: Sequence[str] = ()
        self._lapsed = self._unreplaced = 0
        self._idle_since: float | None = None
        self._reviewed_at = -math.inf
        self._request_out = False
        self.closing = False

    # Orders

    def scale(self, jobs: int, ceiling: float = math.inf, leave_first: Sequence[str] = ()) -> None:
        """Aim at ``jobs``, never holding more than ``ceiling``, not even during a renewal."""
        if not self.closing:
            self._lapsed = max(0, self._lapsed - max(0, self.target - jobs))
            self.target, self._ceiling, self._leave_first = jobs, ceiling, leave_first
            self._timetable.capped = ceiling < 2 * jobs

    def retire(self, jobs: Sequence[Job], now: float) -> None:
        """Give up these very jobs, and want that many fewer."""
        self.scale(max(0, self.target - len(jobs)), self._ceiling)
        for job in jobs:
            self._drain(job, now)

    def try_afresh(self) -> None:
        self.health.forgive()
        self._intake.backoff.reset()
        self._unreplaced = 0
        self._lapsed, self._idle_since = 0, None

    def close(self, now: float) -> None:
        self.scale(0)
        self.closing = True
        self._intake.close(now)
        self._disposal.backoff.reset()
        self.roster.all_clear("outage")

    # Events

    def demand(self, now: float, *, busy: bool, longest_task: float = 0) -> None:
        """Whether the cluster has tasks or holds results, or somebody waits for workers."""
        self._timetable.longest_task = longest_task
        if busy:
            self._lapsed, self._idle_since = 0, None
        elif self._idle_since is None:
            self._idle_since = now

    def submitted(self, answer: Accepted | Rejected, now: float) -> None:
        self._request_out = False
        if not self.roster.jobs:
            self._polling.first_jobs(now)
        self._polling.hurry()
        self._intake.submitted(answer, now)

    def searched(self, tag: str, answer: Accepted | Rejected | None, now: float) -> None:
        self._request_out = False
        self._intake.searched(tag, answer, now)

    def polled(self, answer: Mapping[str, Status] | Rejected, now: float) -> None:
        self._request_out = False
        if isinstance(answer, Rejected):
            message = f"Cannot learn the states of jobs; none is taken for dead. {answer.message}"
            self.roster.warn_once("outage", message)
            self._polling.polled(now, changed=False)
        else:
            if not self._intake.backoff.failures and not self._disposal.backoff.failures:
                self.roster.all_clear("outage")
            self._polling.polled(now, changed=self._lifecycle.polled(answer, now))

    def cancelled(self, problem: Rejected | None, now: float) -> None:
        self._request_out = False
        self._disposal.cancelled(problem, now)

    def started(self, key: str, at: float, now: float) -> None:
        self._tell(key, lambda job: self._lifecycle.started(job, at, now))

    def exited(self, key: str, code: int, signal: str, now: float) -> None:
        self._tell(key, lambda job: self._lifecycle.exited(job, code, signal, now))

    def staffed(
        self, key: str, workers: tuple[str, ...], now: float, retired: bool = False
    ) -> None:
        """``workers`` are now all that a job has connected, perhaps because one ``retired``."""
        stray = Dismiss(key) if workers else None
        self._tell(key, lambda job: self._lifecycle.staffed(job, workers, retired, now), stray)

    def drained(self, key: str, now: float) -> None:
        job = self.roster.jobs.get(key)
        if job and job.phase is Phase.DRAINING:
            self.roster.move(job, Phase.LEAVING, now)

    # Questions

    @property
    def wanted(self) -> int:
        """The target, less the jobs that were not replaced, for want of work or by choice."""
        return max(0, self.target - self._lapsed - self._unreplaced)

    @property
    def prospects(self) -> int:
        """How many jobs have workers, or may come to."""
        alive = self.roster.count(*_COUNTED, Phase.EXPIRING)
        coming = alive if self.health.gave_up else max(alive, self.target - self._unreplaced)
        return coming - len(self.health.held_jobs)

    @property
    def settled(self) -> bool:
        """After `close`: nothing is left, or only what the scheduler will not let us end."""
        if len(self.roster.jobs) > self.roster.count(Phase.CANCELLING) or self._request_out:
            return False
        refused = self._disposal.backoff.failures or self._intake.search_backoff.failures
        return self.empty or bool(refused)

    @property
    def empty(self) -> bool:
        return not self.roster.jobs and not self._intake.unresolved

    def decide(self, now: float) -> list[Action]:
        if now - self._reviewed_at >= _REVIEW_INTERVAL:
            self._reviewed_at = now
            if self._lifecycle.review(now):
                self._polling.hurry()
            self._watch_deadlines(now)
        self.health.review()
        if self._unreplaced:
            self.health.none_replaced()
        self._shed_surplus(now)
        if not self._request_out and (request := self._next_request(now)):
            self._request_out = True
            self.roster.outbox.append(request)
        actions, self.roster.outbox = self.roster.outbox, []
        return actions

    def _tell(self, key: str, event: Callable[[Job], None], if_stray: Action | None = None) -> None:
        pending = self._intake.pending
        if job := self.roster.jobs.get(key):
            event(job)
        elif pending and key.startswith(f"{pending.tag}-"):
            pending.backlog.append(lambda: self._tell(key, event, if_stray))
        elif if_stray:
            self.roster.outbox.append(if_stray)

    def _next_request(self, now: float) -> Request | None:
        return (
            self._disposal.cancel(now)
            or self._intake.search(now)
            or self._polling.poll(now)
            or self._fill_up(now)
        )

    def _fill_up(self, now: float) -> Submit | None:
        missing = self.wanted - self.roster.count(*_COUNTED)
        if missing <= 0:
            self._intake.target_reached()
            return None
        queue_room = (self.policy.max_queued_jobs or math.inf) - self.roster.count(Phase.QUEUED)
        jobs = int(min(missing, queue_room, self._ceiling - self.roster.occupancy(now)))
        return self._intake.submit(jobs, now) if jobs > 0 and self.health.may_submit else None

    def _shed_surplus(self, now: float) -> None:
        roster = self.roster
        surplus = roster.count(*_COUNTED) - self.wanted
        if self.health.queue_is_futile:
            for job in roster.having(Phase.QUEUED):
                roster.close_out(job, JobState.CANCELLED, "other jobs failed", now, gone=False)
        elif surplus > 0:
            # The cheapest to lose go first: the dead, the last to queue, the last to start.
            for job in roster.having(Phase.STARTING, Phase.QUEUED, Phase.DYING)[::-1][:surplus]:
                roster.close_out(job, JobState.CANCELLED, "no longer needed", now, gone=False)
        surplus = roster.count(*STAFFED) - self.target
        if surplus > 0:
            rank = {key: place for place, key in enumerate(self._leave_first)}
            working = sorted(roster.having(Phase.WORKING), key=lambda j: rank.get(j.key, len(rank)))
            for job in (roster.having(Phase.EXPIRING) + working)[:surplus]:
                self._drain(job, now)

    def _watch_deadlines(self, now: float) -> None:
        for job in self.roster.having(*STAFFED):
            times = self._timetable.times(job.stagger)
            if times is None or job.started_at is None:
                return
            if job.phase is Phase.WORKING and now >= job.started_at + times.replace:
                job.reason = "near its walltime"
                self.roster.move(job, Phase.EXPIRING, now)
                self._lost(Verdict.TIMED_OUT, now)
            # With no room for a successor, there is nothing to gain by stopping early.
            alone = self._ceiling <= 1 and self.target
            if now >= job.started_at + (times.finish if alone else times.drain):
                if alone and self._idle_since is None:
                    self.roster.report(logging.WARNING, f"Job {job.id} {_NO_SUCCESSOR}")
                self._drain(job, now)

    def _drain(self, job: Job, now: float) -> None:
        times = self._timetable.times(job.stagger)
        finish_by = now + self._timetable.task_grace
        leave_by = finish_by + _HAND_OVER
        at_walltime = False
        if times and job.started_at is not None:
            at_walltime = job.phase is Phase.EXPIRING
            last_finish, last_leave = job.started_at + times.finish, job.started_at + times.leave
            finish_by = last_finish if at_walltime else min(finish_by, last_finish)
            leave_by = last_leave if at_walltime else min(leave_by, last_leave)
        job.reason = job.reason or "no longer needed"
        job.draining_at = now
        self.roster.move(job, Phase.DRAINING, now)
        self.roster.outbox.append(Drain(job.key, finish_by, leave_by, at_walltime))

    def _lost(self, verdict: Verdict, now: float) -> None:
        """A job no longer counts. On an idle cluster, it may not be worth a new one."""
        if not self.policy.replace:
            self._unreplaced += 1
        if self._idle_since is None or not self.wanted or not self.policy.replace:
            return
        natural = verdict in (Verdict.FINISHED, Verdict.TIMED_OUT)
        if natural or now - self._idle_since >= _FORGOTTEN:
            self._lapsed += 1
            message = "The cluster is idle, so a job is not renewed until there is work again."
            self.roster.report(logging.INFO, message)
