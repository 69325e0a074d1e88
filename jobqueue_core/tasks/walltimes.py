"""Work that starts again when a walltime cuts it short, and so could be paid for forever."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.dask_features import Feature
from jobqueue_core.errors import JobFailedError
from jobqueue_core.fleet import StopReason
from jobqueue_core.tasks.progress import Progress
from jobqueue_core.tasks.workload import Workload

COUNTING_ATTEMPTS = Feature(
    "work that is longer than the walltime is tried for ever",
    {
        "distributed.scheduler:WorkerState.executing": "The tasks that a walltime cuts short.",
        "distributed.shuffle._core:barrier_key": "Names a shuffle through its restarts.",
        "scheduler:plugins.shuffle.active_shuffles": "Which workers take part in which shuffle.",
        "scheduler:task_groups": "Counts tasks by state, without a visit to each.",
    },
)

_ATTEMPTS = 3
_SHUFFLE = "A job reached its walltime during a P2P shuffle or rechunk"
_SHUFFLE_ADVICE = "Raise walltime=, or give it a park_directory= with room for its pieces."


class Walltimes:
    """Counts the attempts of each task and shuffle, across all pools, and ends them at three."""

    def __init__(
        self, scheduler: Scheduler, workload: Workload, warn: Callable[[str], None]
    ) -> None:
        self._scheduler = scheduler
        self.progress = Progress(scheduler)
        self._workload, self._warn = workload, warn
        self._times_cut_short: WeakKeyDictionary[TaskState, int] = WeakKeyDictionary()
        self._generation: WeakKeyDictionary[TaskState, set[str]] = WeakKeyDictionary()
        """For each shuffle, the workers that were there when it was last cut short."""

    def count(self, workers: Sequence[WorkerState]) -> StopReason | None:
        """These workers go at their walltime. Returns why no more jobs should follow, if so."""
        self._count_tasks(workers)
        return self._count_shuffles({ws.address for ws in workers})

    def _count_tasks(self, workers: Sequence[WorkerState]) -> None:
        for ws in workers:
            for ts in ws.executing.keys() & ws.processing:
                message = f"Task {ts.key!r} was still running at its job's walltime"
                if self._add_attempt(ts) < _ATTEMPTS:
                    self._warn(f"{message}, and starts again elsewhere.")
                else:
                    error = JobFailedError(f"{message}, {_ATTEMPTS} times. Raise walltime=.")
                    self._workload.fail(ts, error, worker=ws.address)

    def _count_shuffles(self, leaving: set[str]) -> StopReason | None:
        for barrier in self._shuffles_on(leaving):
            # Jobs that ran together leave one after another, which counts as one attempt.
            if leaving.isdisjoint(self._generation.get(barrier, ())):
                self._generation[barrier] = set(self._scheduler.workers)
                # After the first, it runs through files. So it is here again only if it cannot.
                if 1 < self._add_attempt(barrier) < _ATTEMPTS:
                    again = f"so all of it starts again, for {_ATTEMPTS} attempts at most"
                    self._warn(f"{_SHUFFLE}, {again}. {_SHUFFLE_ADVICE}")
            if self._times_cut_short[barrier] >= _ATTEMPTS:  # Each pool in it is to stop.
                message = f"{_SHUFFLE}, {_ATTEMPTS} times in a row. {_SHUFFLE_ADVICE}"
                return StopReason(JobFailedError, message)
        return None

    def _add_attempt(self, ts: TaskState) -> int:
        times = self._times_cut_short[ts] = self._times_cut_short.get(ts, 0) + 1
        return times

    def _shuffles_on(self, addresses: set[str]) -> Iterator[TaskState]:
        """Each is known by its barrier task, which lasts through restarts."""
        from distributed.shuffle._core import barrier_key

        plugin: Any = self._scheduler.plugins["shuffle"]
        for shuffle in plugin.active_shuffles.values():
            barrier = self._scheduler.tasks.get(barrier_key(shuffle.id))
            if barrier and addresses & shuffle.participating_workers:
                yield barrier
