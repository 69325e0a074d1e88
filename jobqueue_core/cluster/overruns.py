"""Work that starts again when a walltime cuts it short, and so could be paid for forever."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState
from distributed.shuffle._core import barrier_key

from jobqueue_core.cluster.workload import fail
from jobqueue_core.errors import JobFailedError
from jobqueue_core.fleet.actions import Trouble

_ATTEMPTS = 3
_SHUFFLE = "A job reached its walltime during a P2P shuffle or rechunk"
_SHUFFLE_ADVICE = (
    "Raise walltime=, or use the method that keeps its progress, by starting your program with\n"
    '    dask.config.set({"dataframe.shuffle.method": "tasks", "array.rechunk.method": "tasks"})'
)


class Overruns:
    def __init__(self, scheduler: Scheduler, warn: Callable[[str], None]) -> None:
        self._scheduler, self._warn = scheduler, warn
        self._times_cut_short: WeakKeyDictionary[TaskState, int] = WeakKeyDictionary()
        self._generation: WeakKeyDictionary[TaskState, set[str]] = WeakKeyDictionary()

    def at_walltime(self, workers: Sequence[WorkerState]) -> Trouble | None:
        """These workers are about to go. Returns why no more jobs should follow, if so."""
        for ws in workers:
            for ts in ws.executing.keys() & ws.processing:
                message = f"Task {ts.key!r} was still running at its job's walltime"
                if self._count(ts) < _ATTEMPTS:
                    self._warn(f"{message}, and starts again elsewhere.")
                else:
                    error = JobFailedError(f"{message}, {_ATTEMPTS} times. Raise walltime=.")
                    fail(self._scheduler, ts, error, worker=ws.address)
        leaving = {ws.address for ws in workers}
        for barrier in self._shuffles_on(leaving):
            # Jobs that ran together leave one after another, which counts as one attempt.
            if leaving.isdisjoint(self._generation.get(barrier, ())):
                self._generation[barrier] = set(self._scheduler.workers)
                if self._count(barrier) < _ATTEMPTS:
                    again = f"so all of it starts again, for {_ATTEMPTS} attempts at most"
                    self._warn(f"{_SHUFFLE}, {again}. {_SHUFFLE_ADVICE}")
            if self._times_cut_short[barrier] >= _ATTEMPTS:  # Each pool in it is to stop.
                message = f"{_SHUFFLE}, {_ATTEMPTS} times in a row. {_SHUFFLE_ADVICE}"
                return Trouble(JobFailedError, message)
        return None

    def _count(self, ts: TaskState) -> int:
        times = self._times_cut_short[ts] = self._times_cut_short.get(ts, 0) + 1
        return times

    def _shuffles_on(self, addresses: set[str]) -> Iterator[TaskState]:
        """Each is known by its barrier task, which lasts through restarts."""
        plugin: Any = self._scheduler.plugins.get("shuffle")
        for shuffle in getattr(plugin, "active_shuffles", {}).values():
            barrier = self._scheduler.tasks.get(barrier_key(shuffle.id))
            if barrier and addresses & shuffle.participating_workers:
                yield barrier
