"""Frees a ``MultiLock`` whose holder has gone with its job.

A ``Lock`` or ``Semaphore`` has a lease that runs out. This has none, so the task's next run would
wait for its last run for ever.
"""

from __future__ import annotations

import time
from typing import Any

import dask.config
from dask.utils import parse_timedelta

from jobqueue_core.dask_features import Feature
from jobqueue_core.tasks.in_worker import HELD_BY

FREEING_LOCKS = Feature(
    "a MultiLock stays locked if its holder's job ends",
    {
        "scheduler:extensions.multi_locks.requests_left": "Each holder, with zero.",
        "scheduler:extensions.multi_locks.events": "Those that still wait.",
        "distributed.scheduler:WorkerState.server_id": "A new worker may have an old address.",
    },
)


class Locks:
    """It waits for as long as a lease lasts, since a worker may outlive its removal a little."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._locks = scheduler, scheduler.extensions["multi_locks"]
        self._lease = parse_timedelta(dask.config.get("distributed.scheduler.locks.lease-timeout"))
        self._gone_since: dict[str, float] = {}

    def review(self) -> None:
        locks, now = self._locks, time.monotonic()
        of_workers = [holder for holder in locks.requests_left if HELD_BY in holder]
        alive = {ws.server_id for ws in self._scheduler.workers.values()} if of_workers else ()
        self._gone_since = {
            holder: self._gone_since.get(holder, now)
            for holder in of_workers
            if holder.partition(HELD_BY)[2] not in alive
        }
        for holder, since in self._gone_since.items():
            if now - since >= self._lease and holder not in locks.events:
                self._release(holder)

    def _release(self, holder: str) -> None:
        locks = self._locks
        try:
            locks.release(id=holder)
        except KeyError:  # Dask stops waking the others at one that already has enough locks.
            for waiter, event in locks.events.items():
                if not locks.requests_left[waiter]:
                    event.set()
