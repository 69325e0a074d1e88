"""Holding the number of jobs at its target: which to renew, how many to add, which to give up."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta

from jobqueue_core.fleet.actions import Cause, Evict
from jobqueue_core.fleet.deadlines import DrainSchedule
from jobqueue_core.fleet.failures import FailureTracker
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.states import COUNTED, HAS_WORKERS, Event, Phase
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.model import JobState

# After this many idle seconds, not even a job that fails is replaced.
_LONG_IDLE = 600
# Seconds for which a pool may lack jobs before others are asked. An idle Slurm, PBS or Grid Engine
# starts a job within them.
QUEUE_PATIENCE = 20


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What the Dask scheduler needs of the jobs just now."""

    busy: bool
    """Whether it has tasks to run, or somebody waits for workers."""
    longest_task: float = 0
    parking_seconds: float | None = None
    """How long it would take to park all results. None if there is no room for them."""
    unparkable: str = ""
    """What the workers hold that would be lost without them, in words. Empty if nothing."""
    shuffling: bool = False
    """Whether a shuffle would start again if a job left."""


@dataclass(frozen=True, kw_only=True)
class Holdings:
    """The numbers of one fleet's jobs, as a `SharedTarget` counts them."""

    working: int
    idle: int
    """Those of the working ones that could go at no loss."""
    starting: int
    """And the dying, which keep their place until they are judged."""
    expiring: int
    forgone: int
    """Those that have ended, and are not to be replaced for now."""
    running: int
    """All that may hold cores, including those on their way out."""
    stopped: bool


@dataclass(frozen=True)
class Share:
    """One fleet's part of a `SharedTarget`."""

    jobs: int = 0
    most_queued: float = 0
    second_tries: int = 0
    """How many of the jobs stand for ones that are also asked of another pool."""


class Scaler:
    """Compares the jobs that count with the target."""

    def __init__(
        self,
        policy: Policy,
        table: JobTable,
        outbox: Outbox,
        failures: FailureTracker,
        schedule: DrainSchedule,
    ) -> None:
        self._policy, self._table, self._outbox = policy, table, outbox
        self._failures, self._schedule = failures, schedule
        self.target = 0
        self.ceiling: float = math.inf
        self.second_tries = 0
        self.short_since: float | None = None
        """Since when fewer jobs have started than are wanted."""
        self._most_queued: float = math.inf
        self._leave_first: Sequence[str] = ()
        self._unparkable, self._shuffling = "", False
        self.reset()

    def reset(self) -> None:
        """Want the whole target again."""
        self._idle_since: float | None = None
        self._unused_since: float | None = None
        """The same, but only while there are workers: a wait in the queue costs nothing."""
        self._not_renewed = 0
        """Jobs that ended while the cluster was idle. They come back with the next task."""
        self.waits_for_work = False
        self._not_replaced = 0
        """Jobs that ended under replace=False."""

    def aim_at(self, jobs: int, ceiling: float, leave_first: Sequence[str]) -> None:
        reduction = max(0, self.target - jobs)
        self._not_renewed = max(0, self._not_renewed - reduction)
        self.take_share(Share(jobs, most_queued=math.inf), ceiling, leave_first)

    def take_share(self, share: Share, ceiling: float, leave_first: Sequence[str]) -> None:
        self.target, self.ceiling, self._leave_first = share.jobs, ceiling, leave_first
        self._most_queued, self.second_tries = share.most_queued, share.second_tries
        self._not_renewed = min(self._not_renewed, share.jobs)
        self._schedule.at_maximum = ceiling < 2 * share.jobs

    def holdings(self, now: float, idle_jobs: Collection[str]) -> Holdings:
        table = self._table
        idle = filter(None, map(table.live.get, idle_jobs))
        never_ran = table.count(Phase.QUEUED)
        never_ran += sum(job.started_at is None for job in table.in_phase(Phase.CANCELLING))
        return Holdings(
            working=table.count(Phase.WORKING),
            idle=sum(job.phase is Phase.WORKING for job in idle),
            starting=table.count(Phase.STARTING, Phase.DYING),
            expiring=table.count(Phase.EXPIRING),
            forgone=self._not_renewed + self._not_replaced,
            running=table.listed(now) - never_ran,
            stopped=self._failures.stop_reason is not None,
        )

    def demand(self, demand: Demand, now: float) -> None:
        self._unparkable, self._shuffling = demand.unparkable, demand.shuffling
        if demand.busy:
            self._not_renewed, self._idle_since, self.waits_for_work = 0, None, False
            self._outbox.all_clear("idle")
        elif self._idle_since is None:
            self._idle_since = now
        if demand.busy or not (self._table.count(*HAS_WORKERS) or demand.unparkable):
            self._unused_since = None
        elif self._unused_since is None:
            self._unused_since = now

    @property
    def wanted(self) -> int:
        return (
            0
            if self.waits_for_work
            else max(0, self.target - self._not_renewed - self._not_replaced)
        )

    @property
    def missing(self) -> int:
        """How many more jobs are wanted. Below zero, there are too many."""
        return self.wanted - self._table.count(*COUNTED)

    @property
    def has_leaving_jobs(self) -> bool:
        """Whether any that has workers is to go soon."""
        table = self._table
        return bool(table.count(Phase.EXPIRING, Phase.DRAINING)) or (
            table.count(*HAS_WORKERS) > self.target
        )

    @property
    def viable_jobs(self) -> int:
        """How many jobs have workers, or may come to."""
        jobs = self._table.count(*COUNTED, Phase.EXPIRING)
        if not self._failures.has_stopped:
            jobs = max(jobs, self.target - self._not_replaced)
        return jobs - len(self._failures.held_jobs)

    def room(self, now: float) -> float:
        """How many jobs may be submitted before a maximum is exceeded."""
        most_queued = min(self._policy.max_queued_jobs or math.inf, self._most_queued)
        in_queue = most_queued - self._table.count(Phase.QUEUED)
        return min(in_queue, self.ceiling - self._table.listed(now))

    def expire(self, job: Job, reason: str, outcome: JobState, now: float) -> None:
        """Stop counting a job that still works, so that its replacement is submitted."""
        job.reason, job.replacement_due = reason, True
        self._table.apply(job, Event.REPLACEMENT_DUE, now)
        self.lost(outcome, now)

    def lost(self, outcome: JobState, now: float) -> None:
        """A job no longer counts. On an idle cluster, it may not be worth a new one."""
        if not self._policy.replace:
            self._not_replaced += 1
            return
        if self._idle_since is None or self._not_renewed >= self.target:
            return
        if self._unparkable:
            self._warn_of_keeping_jobs()
            return
        ran_its_course = outcome in (JobState.COMPLETED, JobState.TIMEOUT)
        if ran_its_course or now - self._idle_since >= _LONG_IDLE:
            self._not_renewed += 1
            message = "The cluster is idle, so a job is not renewed until there is work again."
            self._outbox.report(logging.INFO, message)

    def watch_deadlines(self, now: float) -> None:
        for job in self._table.in_phase(*HAS_WORKERS):
            times = self._schedule.times(job)
            if times is None:
                continue
            if job.phase is Phase.WORKING and now >= times.replace:
                self.expire(job, "near its walltime", JobState.TIMEOUT, now)
            # With nowhere for its results to go, there is nothing to gain by stopping early.
            alone = self.ceiling <= 1 and self.target and self._schedule.parking_seconds is None
            if now >= (times.finish if alone else times.drain):
                self._schedule.drain(job, now)

    def watch_idle_limit(self, now: float) -> None:
        unused = 0 if self._unused_since is None else now - self._unused_since
        jobs = self._table.in_phase(*HAS_WORKERS) if unused >= self._policy.idle_limit else []
        if jobs:
            self._not_renewed = self.target
            message = (
                f"The cluster has been idle for {self._idle_limit} (idle_limit), so it gives up "
                "its jobs until there is work again."
            )
            self._outbox.report(logging.WARNING, message)
            for job in jobs:
                job.reason = "idle for too long"
                self._schedule.drain(job, now, Cause.IDLE)
        elif self._unparkable and unused >= _LONG_IDLE and self._table.count(*HAS_WORKERS):
            self._warn_of_keeping_jobs()

    def shed_surplus(self, now: float) -> None:
        if self._not_replaced:
            self._failures.not_replaced()
        self._cancel_losers(now)
        self._cancel_surplus(now)
        self._drain_surplus(now)

    def watch_shortage(self, now: float) -> None:
        if self.missing + self._table.count(Phase.QUEUED) <= 0:
            self.short_since = None
        elif self.short_since is None:
            self.short_since = now

    @property
    def _idle_limit(self) -> timedelta:
        return timedelta(seconds=round(self._policy.idle_limit))

    def _warn_of_keeping_jobs(self) -> None:
        self._outbox.warn_once(
            "idle",
            f"The cluster is idle, but keeps its jobs for up to {self._idle_limit} (idle_limit), "
            f"because they hold {self._unparkable}",
        )

    def _cancel_losers(self, now: float) -> None:
        """Queued jobs whose place in a shared target has gone to another pool."""
        if self._table.count(Phase.QUEUED) > self._most_queued:
            for job in self._table.in_phase(Phase.QUEUED)[int(self._most_queued) :]:
                self._table.give_up(job, JobState.CANCELLED, "no longer needed", now)

    def _cancel_surplus(self, now: float) -> None:
        """Jobs with no workers hold nothing, so they go first."""
        table = self._table
        if self._failures.stopped and self._failures.stopped.cancels_queued:
            for job in table.in_phase(Phase.QUEUED):
                table.give_up(job, JobState.CANCELLED, "other jobs failed", now)
        elif (surplus := -self.missing) > 0:
            # The cheapest to lose are last: the dead, the last to queue, the last to start.
            candidates = table.in_phase(Phase.STARTING, Phase.QUEUED, Phase.DYING)
            for job in reversed(candidates[-surplus:]):
                if job.connected_at is not None:  # The tasks of its dead workers await a verdict.
                    self._outbox.put(Evict(job.key, Cause.FAULT, job.started_at or 0))
                table.give_up(job, JobState.CANCELLED, "no longer needed", now)

    def _drain_surplus(self, now: float) -> None:
        surplus = self._table.count(*HAS_WORKERS) - self.target
        if surplus <= 0 or (self._shuffling and self.target):
            return
        rank = {key: place for place, key in enumerate(self._leave_first)}
        working = self._table.in_phase(Phase.WORKING)
        working.sort(key=lambda job: rank.get(job.key, len(rank)))
        for job in [*self._table.in_phase(Phase.EXPIRING), *working][:surplus]:
            self._schedule.drain(job, now)
