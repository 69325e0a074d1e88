"""One target for several pools, which is met by whichever of them starts jobs first.

Jobs that have started count towards the target, whichever pool they are in. What is lacking is
asked of the first pool at once, of the second when it has been lacking for `QUEUE_PATIENCE`
seconds, of the third after twice that, and so on. So no pool has more jobs queued than would make
up the lack by themselves, and when nothing is lacking, none has any.

Jobs can be reserved for a pool, for tasks that not every pool can run. Those count before all
others, and are asked of it at once.

The pools' jobs may differ in size. So amounts here are fractions of the target or of the maximum.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jobqueue_core.fleet.adapting import Adapter, Estimate
from jobqueue_core.fleet.fleet import Fleet
from jobqueue_core.fleet.scaling import QUEUE_PATIENCE, Holdings, Share

# Fractions that should add up to one may miss it by this much.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Member:
    """One pool, with the bounds as numbers of its own jobs. They need not be whole."""

    fleet: Fleet
    least: float
    """The target, or under ``adapt()`` the minimum."""
    most: float = math.inf
    size: int = 1
    """What one of its jobs counts for in an `Estimate`."""


class SharedTarget:
    """Gives each member its `Share`. Call `review` after any news, and a few times a second."""

    def __init__(self, members: Sequence[Member]) -> None:
        """``members`` are in order of preference."""
        self._members = members
        self._leave_first: Sequence[str] = ()
        self._adapter = Adapter(self._sizes_of_working_jobs)
        self._estimate = 0
        self._idle_jobs: Sequence[str] = ()
        self._reserved: Sequence[int] = [0] * len(members)
        self._lack = _Lack()
        self._shares: list[Share | None] = [None] * len(members)

    @property
    def needed(self) -> list[float]:
        """For each member, how many of its jobs would meet the target alone."""
        return [max(each.least, self._estimate / each.size) for each in self._members]

    def start_from(
        self, members: Sequence[Member], estimate: int, leave_first: Sequence[str]
    ) -> None:
        """Take new bounds for the same pools. A pool's turn to be asked comes no later for it."""
        self._members, self._estimate, self._leave_first = members, estimate, leave_first
        self._adapter.reset()
        self._idle_jobs, self._reserved = (), [0] * len(members)

    def adapt(self, estimate: Estimate) -> None:
        self._estimate, self._idle_jobs = self._adapter.choose(estimate, self._estimate)
        self._leave_first = self._idle_jobs

    def reserve(self, jobs: Sequence[int], least_busy_first: Iterable[str]) -> None:
        """For each member, its jobs of the last estimate that no other's can stand in for."""
        self._reserved = jobs
        if any(jobs):  # Others may have to make room.
            self._leave_first = self._idle_jobs or list(least_busy_first)

    def is_overdue(self, now: float) -> bool:
        """Whether even the last member has had its time to make up the lack."""
        return self._lack.older_than(now - QUEUE_PATIENCE * len(self._members)) > _ROUNDING

    def review(self, now: float) -> bool:
        """Returns whether any share has changed."""
        holdings = [each.fleet.holdings(now, self._idle_jobs) for each in self._members]
        if all(self.needed):
            shares = self._divide(holdings, now)
        else:
            self._lack.update(0, now)
            shares = [Share() for _ in self._members]
        changed = shares != self._shares
        self._shares = list(shares)
        for member, share in zip(self._members, shares, strict=True):
            member.fleet.take_share(share, member.most, self._leave_first)
        return changed

    def _divide(self, holdings: Sequence[Holdings], now: float) -> list[Share]:
        needed, most = self.needed, [each.most for each in self._members]
        # If there are too many, those that come last here are given up.
        tally = _Tally(needed, most, [0] * len(needed))
        tally.reserved = tally.keep(self._reserved)
        busy = tally.keep([each.working - each.idle for each in holdings])
        idle = tally.keep([each.idle for each in holdings])
        lack_of_workers, reserved_without_workers = tally.lack, tally.reserved
        starting = tally.keep([each.starting for each in holdings])
        room_for_expiring = tally.room
        forgone = tally.keep([each.forgone for each in holdings])
        # An expiring job stays until its replacement has workers.
        for_now = _Tally(needed, most, reserved_without_workers, lack_of_workers, room_for_expiring)
        expiring = for_now.keep([each.expiring for each in holdings])

        room = 1 - sum(
            each.running / limit for each, limit in zip(holdings, most, strict=True) if limit
        )
        fitting = [_fitting(room, limit) for limit in most]
        # What the maximum keeps us from asking for is not late.
        askable = min(tally.lack, max(n / each for n, each in zip(fitting, needed, strict=True)))
        self._lack.update(askable * needed[0], now)

        shares = []
        turn = 0
        first = next((place for place, each in enumerate(holdings) if not each.stopped), 0)
        for place, held in enumerate(holdings):
            lack = tally.lack
            if turn:
                lack = self._lack.older_than(now - turn * QUEUE_PATIENCE) / needed[0]
            if not held.stopped:
                turn += 1
            shared = int(min(_covering(lack, needed[place]), _fitting(tally.room, most[place])))
            asked = tally.reserved[place] + shared
            working = busy[place] + idle[place]
            kept = working + starting[place] + forgone[place]
            jobs = max(kept + asked, working + expiring[place])
            own = kept + (asked if place == first else tally.reserved[place])
            shares.append(Share(jobs, min(asked, fitting[place]), second_tries=jobs - own))
        return shares

    def _sizes_of_working_jobs(self) -> dict[str, int]:
        return {key: each.size for each in self._members for key in each.fleet.working_jobs()}


@dataclass
class _Tally:
    """Counts jobs towards the target and the maximum, for as long as they are needed and fit."""

    needed: Sequence[float]
    most: Sequence[float]
    reserved: Sequence[int]
    """Places that are already counted, and that each member's jobs fill first."""
    lack: float = 1
    room: float = 1

    def keep(self, jobs: Sequence[int]) -> list[int]:
        """Of these numbers of jobs, one for each member, how many are worth keeping."""
        kept, reserved = [], []
        for count, places, needed, most in zip(
            jobs, self.reserved, self.needed, self.most, strict=True
        ):
            beyond = max(0, count - places)
            more = int(min(beyond, _covering(self.lack, needed), _fitting(self.room, most)))
            if more:
                self.lack = max(0, self.lack - more / needed)
                self.room -= more / most
            kept.append(min(count, places) + more)
            reserved.append(max(0, places - count))
        self.reserved = reserved
        return kept


class _Lack:
    """Since when each part of the lack has lasted. A job that starts makes up the oldest part."""

    def __init__(self) -> None:
        self._parts: deque[tuple[float, float]] = deque()
        """Each is a time, and an amount in jobs of the first member."""

    def update(self, amount: float, now: float) -> None:
        change = amount - self.older_than(now)
        if change > _ROUNDING:
            self._parts.append((now, change))
        while change < -_ROUNDING and self._parts:
            since, oldest = self._parts.popleft()
            change += oldest
            if change > _ROUNDING:
                self._parts.appendleft((since, change))

    def older_than(self, moment: float) -> float:
        return sum(amount for since, amount in self._parts if since <= moment)


def _covering(fraction: float, jobs: float) -> int:
    """The fewest whole jobs that make up this fraction of ``jobs``."""
    return max(0, math.ceil((fraction - _ROUNDING) * jobs))


def _fitting(fraction: float, jobs: float) -> float:
    """The most whole jobs within this fraction of ``jobs``, which may be infinite."""
    return jobs if math.isinf(jobs) else max(0, math.floor((fraction + _ROUNDING) * jobs))
