"""What each pool, and each list of pools, could give the tasks that wait."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from jobqueue_core.cluster.group import slots
from jobqueue_core.cluster.pool import Pool
from jobqueue_core.host.clock import now
from jobqueue_core.tasks import Needs, Supply, Tasks, at_once


def name_of(pools: Sequence[Pool]) -> str:
    return ", ".join(pool.name for pool in pools)


def supplies_of(pools: Sequence[Pool], tasks: Tasks) -> list[Supply]:
    firsts = (pool for pool in pools if pool is pool.group[0])
    return [supply for first in firsts for supply in _of_group(first.group, tasks)]


def _of_group(group: Sequence[Pool], tasks: Tasks) -> Iterator[Supply]:
    """Any pool of a list may start first, so it is for the tasks that fit them all.

    The other tasks are for its pools one by one.
    """
    if len(group) == 1:
        yield _supply(group, tasks, group[0].is_overdue, lambda needs: True)
        return
    offers = [tasks.offer_of(pool) for pool in group]

    def fits_all(needs: Needs) -> bool:
        return all(at_once(needs, offer) for offer in offers)

    yield _supply(group, tasks, group[0].is_overdue, fits_all)
    for pool in group:
        if pool.can_be_asked:
            is_overdue = pool.fleet.is_overdue(now())
            yield _supply([pool], tasks, is_overdue, lambda needs: not fits_all(needs))


def _supply(
    pools: Sequence[Pool], tasks: Tasks, is_overdue: bool, is_for: Callable[[Needs], bool]
) -> Supply:
    """It counts in workers of the first."""
    first = pools[0]

    def workers(pool: Pool, jobs: int) -> float:
        return jobs * pool.shape.workers * slots(pool) / slots(first)

    possible = max(workers(pool, pool.most_possible_jobs) for pool in pools)
    started = sum(workers(pool, pool.fleet.summary().started_jobs) for pool in pools)
    return Supply(
        dataclasses.replace(tasks.offer_of(first), pool=name_of(pools)),
        possible,
        expected=started if is_overdue else possible,
        adapts=first.adaptive is not None,
        running=tasks.workload.running_in({pool.name for pool in pools}),
        is_for=is_for,
    )
