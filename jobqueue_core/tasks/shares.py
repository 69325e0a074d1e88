"""How many workers each pool should have, for the tasks that wait and run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jobqueue_core.tasks.needs import NOTHING, Needs, Offer, at_once, is_dearer

Load = Mapping[Needs, tuple[int, float]]
"""How many such tasks run or could run, and for how many seconds in all."""


class Supply(NamedTuple):
    """One pool, or a list of pools with one target. The numbers are of workers."""

    offer: Offer
    possible: float
    expected: float
    """Fewer than are possible, if its jobs are overdue."""
    adapts: bool = True
    running: Mapping[Needs, int] = {}
    is_for: Callable[[Needs], bool] = lambda needs: True


@dataclass
class Share:
    """One pool's part of the load."""

    workers: float = 0
    has_plain_tasks: bool = False
    work_waits: bool = False
    """Whether it was asked for fewer workers than its tasks could use, since they are short."""


def shares_of(load: Load, pools: Sequence[Supply], target_duration: float) -> dict[str, Share]:
    """By pool's name. What one pool has no room for, or is late with, is asked of the next."""
    shares = {pool.offer.pool: Share() for pool in pools}
    for needs, (count, seconds) in load.items():
        # A task that has cost a worker is not one of the short ones.
        is_learned = needs._replace(resources=(), held=False) != NOTHING
        tasks: float = count if is_learned else math.ceil(min(count, seconds / target_duration))
        are_short = tasks < count
        there, askable = {}, [pool for pool in pools if pool.is_for(needs)]
        for pool in askable:  # A task that runs calls for no job in another pool.
            there[pool.offer.pool] = running = min(tasks, pool.running.get(needs, 0))
            tasks -= running
        for pool in _in_order(needs, askable):
            if (wanted := tasks + there[pool.offer.pool]) > 0:
                share, per_worker = shares[pool.offer.pool], at_once(needs, pool.offer)
                share.workers += min(wanted / per_worker, pool.possible)
                share.has_plain_tasks |= needs == NOTHING
                share.work_waits |= are_short
                tasks = min(tasks, max(0, wanted - pool.expected * per_worker))
    return shares


def _in_order(needs: Needs, pools: Sequence[Supply]) -> list[Supply]:
    """Pools of a fixed size are paid for, so they come first. Else the user's order holds."""
    able = [pool for pool in pools if pool.possible and at_once(needs, pool.offer)]
    names = {name for name, _ in needs.resources}
    # Where no pool is known to have a resource, one job shows whether a pool that may, does.
    able = [pool for pool in able if names <= pool.offer.resources.keys()] or [
        pool._replace(possible=1) for pool in able
    ]
    able.sort(
        key=lambda pool: (
            pool.offer.is_special,
            pool.offer.memory if needs.memory or needs.for_inputs else 0,
            pool.offer.walltime if needs.walltime else 0,
        )
    )
    # Dearer pools are for the tasks that need them, unless the cheaper ones get no worker.
    chosen: list[Supply] = []
    for pool in able:
        if not (pool.adapts and any(c.expected and is_dearer(pool.offer, c.offer) for c in chosen)):
            chosen.append(pool)
    return sorted(chosen, key=lambda pool: (pool.offer.is_special, pool.adapts))
