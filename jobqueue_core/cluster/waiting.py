"""Whoever waits for workers, be it a call or a task, gets them or hears why not."""

from __future__ import annotations

import asyncio
import math
import sys
from collections.abc import Callable, Sequence

from jobqueue_core.cluster.explaining import Explainer
from jobqueue_core.cluster.pool import Pool
from jobqueue_core.errors import JobqueueError, abbreviated
from jobqueue_core.host.clock import now
from jobqueue_core.tasks import Workload
from jobqueue_core.views.text import printable

_WAIT_INTERVAL = 0.01
_PROGRESS_INTERVAL = 1
# Seconds in which tasks that were sent before a wait, and that `adapt` will act on, have arrived.
_TASKS_ON_THEIR_WAY = 2


class Waiting:
    """Watches all pools on behalf of those who wait."""

    def __init__(
        self, pools: Sequence[Pool], workload: Workload, warn: Callable[[str], None]
    ) -> None:
        self._pools, self._workload, self._warn = pools, workload, warn
        self._explainer = Explainer(pools, self._warn_above_progress)
        self.waiters = 0
        workload.before_scatter(self._until_any_worker)

    @property
    def foreign(self) -> int:
        """Workers that somebody else started."""
        return self._workload.workers - sum(p.driver.workers.count for p in self._pools if p.driver)

    def workers_asked(self) -> float:
        busy = self._workload.has_tasks
        return self.foreign + sum(pool.workers_asked(busy=busy) for pool in self._pools)

    async def until(self, count: Callable[[], int], workers: int, timeout: float | None) -> None:
        """Return when there are that many, or at the timeout. Raise if there never will be."""
        start = shown_at = now()
        is_brief = (timeout or math.inf) < 2 * _TASKS_ON_THEIR_WAY
        warn_from = start if is_brief else start + _TASKS_ON_THEIR_WAY
        self.waiters += 1
        try:
            while count() < workers and now() - start < (timeout or math.inf):
                if any(pool.fleet.summary().closing for pool in self._pools):
                    raise JobqueueError("The cluster was closed during the wait for workers.")
                coming = sum(pool.most_possible_jobs * pool.shape.workers for pool in self._pools)
                if coming + self.foreign < workers and (error := _error_of(self._pools)):
                    raise error
                if now() >= warn_from and workers > (asked := self.workers_asked()):
                    warn_from = math.inf
                    self._warn_above_progress(
                        f"Waiting for {abbreviated(workers)} workers, but the cluster is asked "
                        f"for only {asked}."
                    )
                if now() - shown_at >= _PROGRESS_INTERVAL and sys.stderr.isatty():
                    shown_at = now()
                    line = f"{count()}/{workers} workers, {now() - start:.0f} s: {self.reasons()}"
                    _overwrite_line(line)
                await asyncio.sleep(_WAIT_INTERVAL)
        finally:
            self.waiters -= 1
            if shown_at != start:
                _overwrite_line("")

    def reasons(self) -> str:
        return self._explainer.reasons(now())

    def review(self) -> None:
        """Explain a long wait."""
        workload = self._workload
        waiting = bool(self.waiters) or workload.lacks_workers()
        self._explainer.review(now(), waiting=waiting, has_workers=bool(workload.workers))

    async def _until_any_worker(self, timeout: float | None) -> None:
        if self.workers_asked():  # Otherwise Dask's own time limit and error are right.
            await self.until(lambda: self._workload.running_workers, 1, timeout)

    def _warn_above_progress(self, message: str) -> None:
        if self.waiters and sys.stderr.isatty():
            _overwrite_line("")
        self._warn(message)


def _error_of(pools: Sequence[Pool]) -> JobqueueError | None:
    return next(filter(None, (pool.error for pool in pools)), None)


def _overwrite_line(text: str) -> None:
    # Wrapping is off meanwhile, so that the next line can replace all of this one.
    print(f"\r\x1b[K\x1b[?7l{printable(text)}\x1b[?7h", end="", file=sys.stderr, flush=True)
