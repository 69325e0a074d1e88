"""Warns of clusters in this process that still hold jobs, as after a notebook cell is run again."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from jobqueue_core.cluster.pool import Pool

_IDS_SHOWN = 5


class _Open(NamedTuple):
    """A cluster that has started, and is not yet closed."""

    name: str
    pools: Sequence[Pool]
    process: int
    on_users_loop: bool


_open: dict[str, _Open] = {}
"""By the id of the first pool."""


def opened(name: str, pools: Sequence[Pool], *, on_users_loop: bool) -> None:
    _open[pools[0].template.pool_id] = _Open(name, pools, os.getpid(), on_users_loop)


def closed(pools: Sequence[Pool]) -> None:
    _open.pop(pools[0].template.pool_id, None)


def warn_of_others(stacklevel: int) -> None:
    """One warning, however many there are."""
    others = [(key, each) for key, each in list(_open.items()) if each.process == os.getpid()]
    if lines := [line for key, each in others if (line := _describe(key, each))]:
        warnings.warn("\n".join(lines), stacklevel=stacklevel + 1)


def _describe(cluster_id: str, cluster: _Open) -> str:
    summaries = [pool.fleet.summary() for pool in cluster.pools]
    count = sum(max(summary.live_jobs, summary.wanted_jobs) for summary in summaries)
    if not count or summaries[0].closing:
        return ""
    jobs = (job for pool in cluster.pools for job in pool.fleet.jobs(most=_IDS_SHOWN))
    ids = [job.id for job in jobs if job.ended_at is None][:_IDS_SHOWN]
    if len(ids) < count:
        ids.append("...")
    held = "1 job" if count == 1 else f"{count} jobs"
    close = f"jobqueue_core.connect({cluster_id!r}).shutdown()"
    if cluster.on_users_loop:  # It could not answer a call that blocks that loop.
        close = f"await asyncio.to_thread(lambda: {close})"
    return (
        f"The cluster {cluster.name!r} in this process still holds {held} ({', '.join(ids)}). If "
        f"you no longer need it, close it with: {close}"
    )
