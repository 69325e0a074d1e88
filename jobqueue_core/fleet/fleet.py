"""The one way in to a fleet: orders and events go in, actions and snapshots come out."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from jobqueue_core.fleet.actions import Accepted, Action, Dismiss, Rejected, Request, Submit
from jobqueue_core.fleet.adapting import Adapter, Estimate
from jobqueue_core.fleet.allowance import Allowance, Cutoff, Spender, Spending
from jobqueue_core.fleet.cancelling import Canceller
from jobqueue_core.fleet.closing import CloseConfirmer
from jobqueue_core.fleet.deadlines import DrainSchedule
from jobqueue_core.fleet.early import EarlyJobs
from jobqueue_core.fleet.failures import FailureTracker, StopReason
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.nodes import Nodes, NodeTracker
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.polling import Poller
from jobqueue_core.fleet.scaling import QUEUE_PATIENCE, Demand, Holdings, Scaler, Share
from jobqueue_core.fleet.snapshots import (
    JobSnapshot,
    JobTime,
    Summary,
    WaitingJobs,
    by_reason,
    snapshot_of,
)
from jobqueue_core.fleet.states import HAS_WORKERS, Phase
from jobqueue_core.fleet.submitting import Submitter
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.fleet.tracking import JobTracker
from jobqueue_core.fleet.usage import Usage, UsageTracker
from jobqueue_core.model import Status

# Applying the time limits visits every running job, so it is not done at each piece of news.
_SECONDS_BETWEEN_REVIEWS = 0.25

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")


def _atomic(
    method: Callable[Concatenate[Fleet, _Arguments], _Value],
) -> Callable[Concatenate[Fleet, _Arguments], _Value]:
    """Keeps a snapshot, which the user's thread may take, from seeing half of a change."""

    @functools.wraps(method)
    def locked(fleet: Fleet, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
        with fleet._lock:
            return method(fleet, *args, **kwargs)

    return locked


class Fleet:
    """The jobs of one pool. Call its methods as things happen, and do what `decide` returns.

    Times are in seconds since the epoch, by a clock that never jumps.
    """

    def __init__(self, pool_id: str, policy: Policy, nodes: Nodes | None = None) -> None:
        """The fleets of one cluster share their ``nodes``."""
        self.policy = policy
        self._lock = threading.RLock()
        self._outbox = outbox = Outbox()
        self._usage = usage = UsageTracker(policy)
        self._table = table = JobTable(policy, outbox, usage)
        self._nodes = bad_nodes = NodeTracker(policy, table, outbox, nodes or Nodes())
        self._failures = failures = FailureTracker(table, outbox, bad_nodes)
        self._schedule = schedule = DrainSchedule(policy, table, outbox)
        self._scaler = Scaler(policy, table, outbox, failures, schedule)
        self._tracker = JobTracker(
            policy, table, outbox, failures, bad_nodes, schedule, self._scaler, usage
        )
        self._early = early = EarlyJobs(table, schedule, usage)
        self._spender = Spender(policy, table, schedule, self._scaler, usage, early)
        self._submitter = Submitter(pool_id, policy, table, outbox, failures, bad_nodes, early)
        self._canceller = Canceller(policy, table, outbox)
        self._poller = Poller(policy, table)
        self._adapter = Adapter(lambda: dict.fromkeys(self.working_jobs(), 1))
        self._confirmer: CloseConfirmer | None = None
        """Set by `close`."""
        self._reviewed_at = -math.inf
        self._request_out = False

    # Orders

    @_atomic
    def scale(self, jobs: int, ceiling: float = math.inf, leave_first: Sequence[str] = ()) -> None:
        """Aim at ``jobs``, never holding more than ``ceiling``, not even during a renewal."""
        if not self._confirmer:
            self._scaler.aim_at(jobs, ceiling, leave_first)

    @_atomic
    def take_share(self, share: Share, ceiling: float, leave_first: Sequence[str]) -> None:
        """As `scale`, for a member of a `SharedTarget`."""
        if not self._confirmer:
            self._scaler.take_share(share, ceiling, leave_first)

    @_atomic
    def take_allowance(self, allowance: Allowance) -> None:
        """From the cluster's budget."""
        self._spender.take(allowance)
        self._failures.unpaid = allowance.refusal

    @_atomic
    def wind_down(self, cutoff: Cutoff) -> None:
        """Drain every job by these times, and submit no more. The target stays what it is."""
        self._spender.last_cutoff = cutoff

    @_atomic
    def wait_for_work(self) -> None:
        """Submit nothing until there is a task, or a `reset`."""
        self._scaler.waits_for_work = True

    @_atomic
    def adapt(self, estimate: Estimate) -> None:
        jobs, leave_first = self._adapter.choose(estimate, self._scaler.target)
        self.scale(jobs, estimate.ceiling, leave_first)

    @_atomic
    def retire(self, workers: Collection[str], now: float) -> None:
        """Give up the jobs of these workers, and want that many fewer."""
        working = self._table.in_phase(*HAS_WORKERS)
        jobs = [job for job in working if any(name in workers for name in job.workers)]
        self.scale(max(0, self._scaler.target - len(jobs)), self._scaler.ceiling)
        for job in jobs:
            self._schedule.drain(job, now)

    @_atomic
    def renew(self, key: str, now: float, reason: str) -> None:
        """Drain this job now, so that another takes its place."""
        if (job := self._table.live.get(key)) and job.phase in HAS_WORKERS:
            job.reason = reason
            self._schedule.drain(job, now)

    @_atomic
    def excuse_crash(self, key: str) -> None:
        """If this job has ended, a task was to blame, and neither the pool nor the node."""
        job = self._table.live.get(key) or next(
            (j for j in self._table.ended if j.key == key), None
        )
        if job and job.phase not in HAS_WORKERS:
            self._failures.excuse_crash()
            self._nodes.forgive(job.node)

    @_atomic
    def stop(self, reason: StopReason) -> None:
        """Submit nothing more until `reset`. The jobs that there are go on."""
        self._failures.stop(reason)

    @_atomic
    def reset(self) -> None:
        """Forget all failures, because the user has asked for workers again."""
        self._nodes.reset()
        self._failures.reset()
        self._submitter.backoff.reset()
        self._scaler.reset()
        self._adapter.reset()

    @_atomic
    def close(self, now: float) -> None:
        """End every job. `Summary.closed` says when that is done."""
        if self._confirmer:
            return
        self.scale(0)
        self._confirmer = CloseConfirmer(self.policy, self._table, self._outbox, self._usage, now)
        self._submitter.close(now)
        self._canceller.backoff.reset()
        self._outbox.all_clear("outage")

    # Answers to requests

    @_atomic
    def submitted(self, answer: Accepted | Rejected, now: float) -> None:
        self._answered(answer)
        if not self._table.live:
            self._poller.first_jobs_submitted(now)
        self._poller.hurry()
        self._submitter.submitted(answer, now)
        self._note_new_jobs()

    @_atomic
    def searched(self, tag: str, answer: Accepted | Rejected | None, now: float) -> None:
        self._answered(answer)
        self._submitter.searched(tag, answer, now)
        self._note_new_jobs()

    @_atomic
    def polled(self, answer: Mapping[str, Status] | Rejected, now: float) -> None:
        self._answered(answer)
        if isinstance(answer, Rejected):
            message = f"Cannot learn the states of jobs; none is taken for dead. {answer.message}"
            self._outbox.warn_once("outage", message)
            self._poller.polled({}, now, changed=False)
            return
        if not self._submitter.backoff.failures and not self._canceller.backoff.failures:
            self._outbox.all_clear("outage")
        changed = self._tracker.polled(answer, self._poller.asked_at, now)
        self._poller.polled(answer, now, changed=changed)

    @_atomic
    def history_told(self, answer: Mapping[str, Status] | Rejected, now: float) -> None:
        self._answered(answer)
        self._tracker.history_told(answer, now)

    @_atomic
    def cancelled(self, problem: Rejected | None, now: float) -> None:
        self._answered(problem)
        self._canceller.cancelled(problem, now)

    @_atomic
    def confirmed(self, answer: Mapping[str, Status] | Rejected, now: float) -> None:
        self._answered(answer)
        assert self._confirmer
        self._confirmer.confirmed(answer, now)

    # News

    @_atomic
    def demand(self, demand: Demand, now: float) -> None:
        self._schedule.longest_task = demand.longest_task
        self._schedule.parking_seconds = demand.parking_seconds
        self._scaler.demand(demand, now)

    @_atomic
    def started(
        self, key: str, at: float, now: float, node: str = "", looked_at: float | None = None
    ) -> None:
        """A job's script says that it began ``at`` this time, by its node's clock.

        ``looked_at`` is the last look that did not find that news, unless it was just now.
        """
        before = now if looked_at is None else looked_at
        self._early.runs_since(key, at, now)
        self._deliver(key, lambda job: self._tracker.started(job, at, node, before, now))

    @_atomic
    def granted(self, key: str, cores: int, gpus: int) -> None:
        """A job's script or worker says what it was given in all. Zero is unknown."""
        if early := self._early.job(key):
            self._usage.granted(early, cores, gpus)
        self._deliver(key, lambda job: self._usage.granted(job, cores, gpus))

    @_atomic
    def stalled(self, seconds: float, now: float) -> None:
        """This process has not run for so long that new workers may have given up on it."""
        self._tracker.ender.stalled(seconds, now)

    @_atomic
    def signalled(self, key: str, signal: str, now: float) -> None:
        """A job's script says that it got a signal which warns of its end."""
        self._deliver(key, lambda job: self._tracker.interruptions.signalled(job, signal, now))

    @_atomic
    def unresponsive(self, since: Mapping[str, float]) -> None:
        """By key, all the jobs that have a node which does not answer, and since when."""
        for job in self._table.in_phase(*HAS_WORKERS, Phase.DRAINING):
            job.unresponsive_since = since.get(job.key)

    @_atomic
    def exited(self, key: str, code: int, signal: str, now: float) -> None:
        """A job's script says that it has ended, perhaps because of a ``signal``."""
        self._early.exited(key, now)
        self._deliver(key, lambda job: self._tracker.exited(job, code, signal, now))

    @_atomic
    def workers_changed(
        self, key: str, workers: tuple[str, ...], now: float, retired: bool = False
    ) -> None:
        """``workers`` are now all that a job has connected, perhaps because one ``retired``."""
        self._early.workers_changed(key, workers, now)
        self._deliver(
            key,
            lambda job: self._tracker.workers_changed(job, workers, retired, now),
            if_unknown=Dismiss(key) if workers else None,
        )

    @_atomic
    def drained(self, key: str, now: float) -> None:
        self._deliver(key, lambda job: self._tracker.drained(job, now))

    # What comes out

    @_atomic
    def decide(self, now: float) -> list[Action]:
        """What to do now. Call it after any news, and a few times a second."""
        if now - self._reviewed_at >= _SECONDS_BETWEEN_REVIEWS:
            self._reviewed_at = now
            if self._tracker.review(now):
                self._poller.hurry()
            self._scaler.watch_idle_limit(now)
            self._scaler.watch_deadlines(now)
            self._nodes.review(now)
            if self._spender.watches_queue:
                self._poller.hurry()
        self._failures.review(now)
        self._spender.enforce(now)
        self._scaler.shed_surplus(now)
        self._scaler.watch_shortage(now)
        if not self._request_out and (request := self._next_request(now)):
            self._request_out = True
            self._outbox.put(request)
        return self._outbox.take()

    @_atomic
    def summary(self) -> Summary:
        return Summary(
            target=self._scaler.target - self._scaler.second_tries,
            started_jobs=self._table.count(Phase.STARTING, Phase.WORKING),
            live_jobs=len(self._table.live),
            known_jobs=len(self._table.live) + len(self._table.ended),
            wanted_jobs=0 if self._failures.has_stopped else self._scaler.wanted,
            jobs_with_workers=self._table.count(*HAS_WORKERS),
            cancelling=self._table.count(Phase.CANCELLING),
            viable_jobs=self._scaler.viable_jobs,
            stop_reason=self._failures.stop_reason,
            stopped=self._failures.has_stopped,
            outage=self._outbox.standing.get("outage", ""),
            warnings=tuple(self._outbox.standing.values()),
            failed_searches=self._submitter.search_backoff.failures,
            empty=self._is_empty(),
            closing=self._confirmer is not None,
            closed=self._is_closed(),
        )

    @_atomic
    def jobs(self, most: int | None = None) -> tuple[JobSnapshot, ...]:
        """Live jobs and the last to end, oldest first. With ``most``, running ones come first."""
        table = self._table
        jobs = [*table.live.values(), *table.ended] if most is None else table.most_telling(most)
        jobs.sort(key=lambda job: (job.submission.at, job.index))
        return tuple(snapshot_of(job, self.policy.walltime) for job in jobs)

    @_atomic
    def holdings(self, now: float, idle_jobs: Collection[str] = ()) -> Holdings:
        return self._scaler.holdings(now, idle_jobs)

    @_atomic
    def spending(self, now: float) -> Spending:
        return self._spender.spending(now)

    @_atomic
    def working_jobs(self) -> list[str]:
        """The keys of those that have workers."""
        return [job.key for job in self._table.in_phase(*HAS_WORKERS)]

    @_atomic
    def time_of(self, key: str, now: float) -> JobTime:
        job = self._table.live.get(key)
        if job is None or job.connected_at is None or job.started_at is None:
            return JobTime(now)
        times, deadline = self._schedule.times(job), job.deadline(self.policy.walltime) or math.inf
        left = (times.finish if times else deadline) - now
        walltime = self.policy.walltime or deadline - job.started_at
        return JobTime(now, now - job.connected_at, left, walltime)

    @property
    def has_leaving_jobs(self) -> bool:
        return self._scaler.has_leaving_jobs

    @_atomic
    def suspended_jobs(self) -> list[str]:
        """The keys of those that the site has stopped for a while."""
        jobs = self._table.in_phase(*HAS_WORKERS, Phase.DRAINING)
        return [job.key for job in jobs if job.suspended_since is not None]

    @_atomic
    def is_overdue(self, now: float) -> bool:
        """Whether it has lacked jobs for so long that other pools should not count on it."""
        since = self._scaler.short_since
        return since is not None and now - since >= QUEUE_PATIENCE

    @_atomic
    def waiting(self) -> list[WaitingJobs]:
        return by_reason(self._table.in_phase(Phase.QUEUED), self._table.in_phase(Phase.STARTING))

    @_atomic
    def usage(self, now: float) -> Usage:
        return self._table.usage(now, self._early.started)

    def _answered(self, answer: object) -> None:
        # First, so that nothing which goes wrong with this answer can hold up the next request.
        self._request_out = False
        if isinstance(answer, Rejected) and answer.bug:
            self._failures.stop(StopReason(answer.bug, answer.message))

    def _note_new_jobs(self) -> None:
        if self._confirmer:  # The submission was under way as the fleet closed.
            self._confirmer.watch(self._table.live.values())

    def _deliver(
        self, key: str, news: Callable[[Job], None], if_unknown: Action | None = None
    ) -> None:
        """A job can start, and even end, before its submit command has answered."""
        pending = self._submitter.pending
        if job := self._table.live.get(key):
            news(job)
        elif pending and key.startswith(f"{pending.tag}-"):
            pending.backlog.append(lambda: self._deliver(key, news, if_unknown))
        elif if_unknown:
            self._outbox.put(if_unknown)

    def _next_request(self, now: float) -> Request | None:
        if self._confirmer and self._is_empty():
            return self._confirmer.request(now)
        return (
            self._canceller.cancel(now)
            or self._submitter.search(now)
            or self._poller.poll(now)
            or self._tracker.history.request(now)
            or self._submit_missing(now)
        )

    def _submit_missing(self, now: float) -> Submit | None:
        missing = self._scaler.missing
        if missing <= 0:
            self._submitter.target_reached()
            return None
        jobs = int(min(missing, self._scaler.room(now), self._spender.room))
        if jobs <= 0 or not self._failures.may_submit(now):
            return None
        return self._submitter.submit(jobs, self._spender.walltime(), now)

    def _is_empty(self) -> bool:
        return not self._table.live and not self._submitter.unresolved

    def _is_closed(self) -> bool:
        if not self._confirmer or self._request_out:
            return False
        if self._is_empty():
            return self._confirmer.done
        # What the batch scheduler will not let us end is left to the watchdog.
        only_cancels_left = len(self._table.live) == self._table.count(Phase.CANCELLING)
        failing = self._canceller.backoff.failures or self._submitter.search_backoff.failures
        return only_cancels_left and bool(failing)
