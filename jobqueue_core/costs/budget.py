"""``max_core_hours``: one limit on what all the pools of a cluster may spend.

It is kept in two ways. No job is asked for more time than what is left would pay for, if all the
jobs that are wanted ran that long. And just before nothing is left, every job is drained.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

from jobqueue_core.errors import BudgetError
from jobqueue_core.fleet import Allowance, Cutoff, Fleet, Report, Spending, StopReason

SECONDS_PER_HOUR = 3600
_WARN_AT = 0.8
# A job is not worth its start-up if it would run for less than this fraction of the time that the
# whole budget pays for, kept between these seconds.
_SHORTEST_JOB = 0.05, 10, 300
# Likewise, how long before the limit the last drain begins, and how long after it that may end.
_GRACE = 0.02, 2, 120
# The fraction of the budget that may be kept back for parking.
_MOST_FOR_PARKING = 0.1
_WHAT_TO_DO = "To go on, raise cluster.max_core_hours."


class Budget:
    """Gives each fleet its `Allowance`. Call `review` before any of them decides."""

    def __init__(self, fleets: Sequence[Fleet], core_hours: float | None) -> None:
        self._fleets = fleets
        self.set_limit(core_hours)

    def set_limit(self, core_hours: float | None) -> None:
        self.core_hours = core_hours
        self._has_warned = False
        self._cutoff: Cutoff | None = None
        self._refusal: StopReason | None = None
        for fleet in self._fleets:
            fleet.take_allowance(Allowance())

    def review(self, now: float) -> list[Report]:
        """Returns what to tell the user."""
        if self.core_hours is None:
            return []
        limit = self.core_hours * SECONDS_PER_HOUR
        pools = [fleet.spending(now) for fleet in self._fleets]
        spent = sum(pool.core_seconds for pool in pools)
        self._cutoff = self._cutoff or _cutoff(pools, limit, spent, now)

        reports = []
        if spent >= _WARN_AT * limit and not self._has_warned:
            self._has_warned = True
            message = f"{self._used(spent)} At the limit it gives up its jobs. {_WHAT_TO_DO}"
            reports.append(Report(logging.WARNING, message))

        free = limit - spent - sum(pool.promised for pool in pools)
        wanted = sum(pool.cores_wanted for pool in pools)
        # The user hears of the end only once the results are safe.
        is_over = not any(pool.has_workers if self._cutoff else pool.has_jobs for pool in pools)
        refusal = None
        for fleet, pool in zip(self._fleets, pools, strict=True):
            cores = max(wanted, pool.cores_asked)
            seconds = free / cores
            if not self._cutoff and seconds >= _part(limit / cores, *_SHORTEST_JOB):
                fleet.take_allowance(Allowance(seconds))
                continue
            if is_over:
                refusal = refusal or self._refusal or self._refuse(spent, limit, cores)
            fleet.take_allowance(Allowance(0, self._cutoff, refusal))
        if refusal and not self._refusal:
            reports.append(Report(logging.ERROR, refusal.message))
        self._refusal = refusal
        return reports

    def _refuse(self, spent: float, limit: float, cores: int) -> StopReason:
        words = self._used(spent)
        if not self._cutoff and spent < limit:
            words += f" The rest would pay for only {(limit - spent) / cores:.0f} s of "
            words += "1 core." if cores == 1 else f"{cores} cores."
        return StopReason(BudgetError, f"{words} No more jobs are submitted. {_WHAT_TO_DO}")

    def _used(self, spent: float) -> str:
        hours = float(f"{spent / SECONDS_PER_HOUR:.3g}")
        return f"The cluster has used {hours:.12g} of its max_core_hours={self.core_hours:.12g}."


def _cutoff(pools: Sequence[Spending], limit: float, spent: float, now: float) -> Cutoff | None:
    """The terms of the last drain, if it is time for it."""
    cores = sum(pool.cores_running for pool in pools)
    if not cores:
        return Cutoff(now, now) if spent >= limit else None
    seconds_left, grace = max(0, limit - spent) / cores, _part(limit / cores, *_GRACE)
    parking = max(pool.parking_seconds for pool in pools)
    if seconds_left > grace + min(parking, _MOST_FOR_PARKING * limit / cores):
        return None
    leave_by = now + seconds_left + grace
    if not seconds_left:  # The limit was lowered, which is no reason to lose results.
        leave_by += parking
    return Cutoff(finish_by=now + min(grace, seconds_left) / 2, leave_by=leave_by)


def _part(seconds: float, fraction: float, least: float, most: float) -> float:
    return max(least, min(fraction * seconds, most))
