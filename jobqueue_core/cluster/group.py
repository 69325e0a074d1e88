"""Pools that were given one target, as by ``scale(jobs=8, pool=["normal", "preempt"])``."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jobqueue_core.cluster.pool import Pool
from jobqueue_core.errors import ConfigError, abbreviated, suggest
from jobqueue_core.fleet import Member, SharedTarget
from jobqueue_core.host.clock import now

PoolNames = str | Sequence[str] | None


def named(pools: Sequence[Pool], names: PoolNames) -> list[Pool]:
    """The pools that the user means by ``pool=``, in the user's order."""
    known = {pool.name: pool for pool in pools}
    if names is None and len(pools) == 1:
        return list(pools)
    wanted: list[Any] = list(names) if isinstance(names, list | tuple) and names else [names]
    for name in wanted:
        if not isinstance(name, str):
            raise ConfigError(f"Say which pool, with pool=: {', '.join(known)}, or a list of them.")
        if name not in known:
            words = f"There is no pool {abbreviated(name)}, only {', '.join(known)}."
            raise ConfigError(f"{words}{suggest(name, known)}")
    if len(set(wanted)) < len(wanted):
        raise ConfigError(f"pool={abbreviated(names)} names a pool twice.")
    return [known[name] for name in wanted]


def members_to_scale(pools: Sequence[Pool], amounts: Mapping[str, Any]) -> list[Member]:
    overlap = all(pool.template.settings.lifetime.overlap for pool in pools)
    needed = [pool.amounts.exactly(amounts) for pool in pools]
    return [
        Member(pool.fleet, jobs, math.inf if overlap else math.ceil(jobs))
        for pool, jobs in zip(pools, needed, strict=True)
    ]


def members_to_adapt(
    pools: Sequence[Pool], least: Mapping[str, Any], most: Mapping[str, Any]
) -> list[Member]:
    if len({frozenset(pool.shape.resources) for pool in pools}) > 1:
        raise ConfigError(
            f"The pools {', '.join(pool.name for pool in pools)} have different resources, so one "
            "cannot run another's tasks. Call adapt() for each of them."
        )
    ceilings = [pool.amounts.exactly_within(most) for pool in pools]
    if 0 < max(ceilings) < 1:
        ceilings = [pool.amounts.at_most(most) for pool in pools]
    return [
        Member(pool.fleet, pool.amounts.exactly(least), jobs, pool.shape.workers * slots(pool))
        for pool, jobs in zip(pools, ceilings, strict=True)
    ]


def slots(pool: Pool) -> int:
    """What one worker counts for, beside another pool's. Tasks may need a whole worker's GPU."""
    return 1 if pool.shape.resources else pool.shape.threads or 1


def share_target(pools: Sequence[Pool], members: Sequence[Member], *, adapts: bool) -> None:
    """Take the pools from whatever steered them, and give them this one target.

    If it ``adapts``, it starts from what they hold, so that no busy or queued job is given up.
    """
    target = pools[0].shared if list(pools[0].group) == list(pools) else None
    if target:
        held = math.ceil(target.needed[0] * members[0].size)
    else:
        held = sum(pool.target * each.size for pool, each in zip(pools, members, strict=True))
        target = SharedTarget(members)
    for pool in pools:
        pool.take_new_order(stay_in_group=pool.shared is target)
    drivers = [pool.driver for pool in pools if pool.driver]
    leave_first = [key for driver in drivers for key in driver.workers.least_busy_first()]
    target.start_from(members, held if adapts else 0, leave_first)
    for pool, member in zip(pools, members, strict=True):
        pool.shared, pool.member, pool.group = target, member, pools
    review_shares(pools)


def review_shares(pools: Sequence[Pool]) -> None:
    for first in pools:
        if first.shared and first is first.group[0] and first.shared.review(now()):
            for pool in first.group:
                pool.wake()


def targets_of(pools: Sequence[Pool]) -> list[tuple[str, dict[str, Any]]]:
    """The calls of ``scale`` and ``adapt`` that would give another cluster the same targets."""
    calls: list[tuple[str, dict[str, Any]]] = []
    for pool in (pool for pool in pools if pool is pool.group[0]):
        names = [each.name for each in pool.group]
        if pool.adaptive:
            kind = type(pool.adaptive).__bases__[0]  # Dask's class, or the user's own.
            calls.append(
                ("adapt", {**pool.adapt_options[tuple(names)], "Adaptive": kind, "pool": names})
            )
        else:
            amounts = dict(pool.amounts_of_group) if pool.shared else {"jobs": pool.target}
            calls.append(("scale", {"n": amounts.pop("workers", None), **amounts, "pool": names}))
    return calls
