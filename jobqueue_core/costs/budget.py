"""``max_core_hours``: one limit on what all the jobs of a cluster may spend.

It is kept in three ways. No job is asked for more time than what is left would pay for, if all the
jobs that are wanted ran that long. No more jobs wait in the queue than could be stopped in time, if
they all started now. And early enough before nothing is left, every job is drained.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from jobqueue_core.costs.report import PoolReport
from jobqueue_core.errors import BudgetError
from jobqueue_core.fleet import Allowance, Cutoff, Fleet, Report, Spending, StopReason

SECONDS_PER_HOUR = 3600
_WARN_AT = 0.8
# A job is not worth its start-up if it would run for less than this fraction of the time that the
# whole budget pays for, kept between these seconds.
_SHORTEST_JOB = 0.05, 10, 300
# Likewise, the time that the last drain has for tasks and results,
_TO_DRAIN = 0.02, 2, 120
# and that is left after it for the jobs to exit. For the last two thirds, they are cancelled.
_TO_EXIT = 0.01, 4.5, 90
# Seconds to stop a job that a poll has shown to run, and the least that is allowed for that poll.
_TO_STOP, _TO_NOTICE = 10, 10
# The fraction of the budget that may be kept back for parking, and as much for fetching results
# from a scheduler_job, which itself costs until it ends.
_MOST_KEPT_BACK = 0.1
# Seconds: the most and the least for that fetching, and what a scheduler_job takes to end.
_MOST_TO_FETCH, _LEAST_TO_FETCH, _TO_END = 3600, 10, 10
# Seconds for which it goes on after the drain, if the user has lowered the limit so far.
_TO_THINK_AGAIN = 300
# A cutoff that differs by fewer seconds than this is the same one.
_SAME_CUTOFF = 0.25
_WHAT_TO_DO = "To go on, raise cluster.max_core_hours."


@dataclass(frozen=True)
class SchedulerJob:
    """The job that a cluster itself runs in."""

    started_at: float
    cores: int
    gpus: int = 0
    queue_seconds: float = 0
    others: PoolReport = field(default_factory=PoolReport)
    """The sum of the campaign's other such jobs."""


class Budget:
    """Gives each fleet its `Allowance`. Call `review` before any of them decides."""

    def __init__(self, fleets: Sequence[Fleet], core_hours: float | None) -> None:
        self._fleets = fleets
        self.scheduler_job: SchedulerJob | None = None
        self.earlier_core_hours = 0.0
        """What the workers of a campaign's earlier owners have spent."""
        self.set_limit(core_hours)
        self._was_changed = False

    def set_limit(self, core_hours: float | None) -> None:
        self.core_hours, self._was_changed = core_hours, True
        self._has_warned = False
        self._was_spent_when_set: bool | None = None
        self._cutoff: Cutoff | None = None
        self._refusal: StopReason | None = None
        for fleet in self._fleets:
            fleet.take_allowance(Allowance())

    def ends_scheduler_job(self, now: float) -> bool:
        """Whether the cluster itself must end now."""
        if self.core_hours is None:
            return False
        spent = self._spent([fleet.spending(now) for fleet in self._fleets], now)
        is_reviewed = self._was_spent_when_set is not None
        return is_reviewed and self._seconds_to_fetch(spent, now) <= 0

    def review(self, now: float) -> list[Report]:
        """Returns what to tell the user."""
        if self.core_hours is None:
            return []
        whole, own = self.core_hours * SECONDS_PER_HOUR, self._own_cores
        to_fetch = max(own * _LEAST_TO_FETCH, min(own * _MOST_TO_FETCH, _MOST_KEPT_BACK * whole))
        limit = whole - to_fetch - own * _TO_END
        pools = [fleet.spending(now) for fleet in self._fleets]
        spent = self._spent(pools, now)
        self._review_cutoff(pools, limit, spent, now)

        reports = []
        if spent >= _WARN_AT * whole and not self._has_warned:
            self._has_warned = True
            message = f"{self._used(spent)} At the limit it gives up its jobs. {_WHAT_TO_DO}"
            reports.append(Report(logging.WARNING, message))

        free = limit - spent - sum(pool.promised for pool in pools)
        wanted = sum(pool.cores_wanted for pool in pools)
        running = own + sum(pool.cores_running for pool in pools)
        # The cores that could start now and be stopped in time.
        to_notice = max(_TO_NOTICE, *(pool.poll_interval for pool in pools))
        spare = max(0, (limit - spent) / (to_notice + _TO_STOP) - running)
        # The user hears of the end only once the results are safe.
        is_final = self._cutoff and spent >= _WARN_AT * limit
        is_over = not any(pool.has_workers if is_final else pool.has_jobs for pool in pools)
        refusal = None
        for fleet, pool in zip(self._fleets, pools, strict=True):
            cores = max(wanted, pool.cores_asked) + own
            seconds = _share(free, cores, pools)
            # One job must be tried, or nothing would ever tell how large they are.
            most_queued = max(_room_in_queue(spare, pool, pools), spare >= pool.cores_per_job)
            pays_for_one = most_queued and seconds >= _part(limit / cores, *_SHORTEST_JOB)
            if pays_for_one and not self._cutoff:
                fleet.take_allowance(Allowance(seconds, most_queued=most_queued))
                continue
            if is_over:
                refusal = refusal or self._refusal or self._refuse(spent, limit, cores, now)
            fleet.take_allowance(Allowance(0, self._cutoff, refusal, most_queued))
        if refusal and not self._refusal:
            reports.append(Report(logging.ERROR, refusal.message))
        self._refusal = refusal
        return reports

    @property
    def _own_cores(self) -> int:
        return self.scheduler_job.cores if self.scheduler_job else 0

    def _spent(self, pools: Sequence[Spending], now: float) -> float:
        spent = self.earlier_core_hours * SECONDS_PER_HOUR + sum(
            pool.core_seconds for pool in pools
        )
        if own := self.scheduler_job:
            spent += own.cores * (now - own.started_at) + own.others.core_hours * SECONDS_PER_HOUR
        return spent

    def _seconds_to_fetch(self, spent: float, now: float) -> float:
        if self.core_hours is None or not self._own_cores:
            return math.inf
        if self._was_changed and self._was_spent_when_set and self._cutoff:
            return self._cutoff.cancel_by + _TO_THINK_AGAIN - now
        return (self.core_hours * SECONDS_PER_HOUR - spent) / self._own_cores - _TO_END

    def _review_cutoff(
        self, pools: Sequence[Spending], limit: float, spent: float, now: float
    ) -> None:
        """Set the terms of the last drain if it is time for it. A larger grant can tighten them."""
        cores = sum(pool.cores_running for pool in pools)
        if not cores:
            if self._was_spent_when_set is None:
                self._was_spent_when_set = spent >= limit
            if spent >= limit:
                self._cutoff = self._cutoff or Cutoff(now, now, now)
            elif spent < _WARN_AT * limit and not any(pool.has_jobs for pool in pools):
                # The jobs were too large to go on, or have turned out to cost less.
                self._cutoff, self._was_spent_when_set = None, False
            return
        cores += self._own_cores
        to_drain, to_exit = (_part(limit / cores, *each) for each in (_TO_DRAIN, _TO_EXIT))
        parking = max(pool.parking_seconds for pool in pools)
        if self._was_spent_when_set is None:
            needed = to_drain + parking + to_exit if self._was_changed else 0
            self._was_spent_when_set = spent + cores * needed >= limit
        if self._was_spent_when_set:  # To lower the limit is no reason to lose results.
            leave_by = now + to_drain + parking
            self._cutoff = self._cutoff or Cutoff(now, leave_by, leave_by + to_exit)
            return
        leave_by = now + (limit - spent) / cores - to_exit
        if self._cutoff and leave_by > self._cutoff.leave_by - _SAME_CUTOFF:
            return
        if self._cutoff or leave_by - now <= to_drain + min(
            parking, _MOST_KEPT_BACK * limit / cores
        ):
            finish_by = now + min(to_drain, leave_by - now) / 2
            self._cutoff = Cutoff(finish_by, leave_by, leave_by + to_exit / 3)

    def _refuse(self, spent: float, limit: float, cores: int, now: float) -> StopReason:
        words = self._used(spent)
        if not self._cutoff and spent < limit:
            words += f" The rest would pay for only {(limit - spent) / cores:.0f} s of "
            words += "1 core." if cores == 1 else f"{cores} cores."
        words += " No more jobs are submitted."
        if math.isfinite(seconds := self._seconds_to_fetch(spent, now)):
            left = timedelta(seconds=int(max(0, seconds)))
            words += f" Its scheduler_job ends in {left}, with all that is not published."
        return StopReason(BudgetError, f"{words} {_WHAT_TO_DO}")

    def _used(self, spent: float) -> str:
        hours = float(f"{spent / SECONDS_PER_HOUR:.3g}")
        return f"The cluster has used {hours:.12g} of its max_core_hours={self.core_hours:.12g}."


def _room_in_queue(spare: float, pool: Spending, pools: Sequence[Spending]) -> int:
    """A pool's part of the spare cores, in jobs. Those that wait already keep their places."""
    queued = sum(each.jobs_queued * each.cores_at_risk for each in pools)
    if queued > spare:
        return int(pool.jobs_queued * spare / queued)
    sharers = max(1, sum(each.has_jobs or each.cores_wanted > 0 for each in pools))
    return pool.jobs_queued + int((spare - queued) / sharers / pool.cores_at_risk)


def _share(free: float, cores: int, pools: Sequence[Spending]) -> float:
    """The seconds that a new job may ask for: an even share of the core-seconds that are free.

    It is less where earlier jobs have asked for more, so that the batch scheduler's own limits add
    up to the budget. But after a scale-up they may have asked for all, and then only a drain helps.
    """
    even, missing = free / cores, cores - sum(pool.cores_allotted for pool in pools)
    rest = (free - sum(pool.allotted for pool in pools)) / max(1, missing)
    return rest if even / 2 <= rest < even else even


def _part(seconds: float, fraction: float, least: float, most: float) -> float:
    return max(least, min(fraction * seconds, most))
