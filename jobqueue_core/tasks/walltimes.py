"""Work that starts again when a walltime cuts it short, and so could be paid for for ever."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.dask_features import Feature
from jobqueue_core.errors import JobFailedError, abbreviated
from jobqueue_core.fleet import JobTime, StopReason
from jobqueue_core.tasks.ladder import Run, after_walltime
from jobqueue_core.tasks.lessons import Lessons
from jobqueue_core.tasks.moves import Moves
from jobqueue_core.tasks.needs import Offer
from jobqueue_core.tasks.offers import Offers
from jobqueue_core.tasks.parents import Parents
from jobqueue_core.tasks.progress import Progress

COUNTING_ATTEMPTS = Feature(
    "work that is longer than the walltime is tried for ever",
    {
        "distributed.scheduler:WorkerState.executing": "The tasks that a walltime cuts short.",
        "distributed.shuffle._core:barrier_key": "Names a shuffle through its restarts.",
        "scheduler:plugins.shuffle.active_shuffles": "Which workers take part in which shuffle.",
    },
)

_ATTEMPTS = 3
_DONE = ("memory", "erred", "released", "forgotten")
_SHUFFLE = "A job reached its walltime during a P2P shuffle or rechunk"
_SHUFFLE_ADVICE = "Raise walltime=, or give it a park_directory= with room for its pieces."


class Walltimes:
    """Moves or fails the tasks that are cut short, and ends a shuffle at its third attempt."""

    def __init__(
        self,
        scheduler: Scheduler,
        lessons: Lessons,
        offers: Offers,
        parents: Parents,
        moves: Moves,
        warn: Callable[[str], None],
    ) -> None:
        self._scheduler, self._lessons, self._offers = scheduler, lessons, offers
        self._parents, self._moves, self._warn = parents, moves, warn
        self.progress = Progress(scheduler)
        self._times_cut_short: WeakKeyDictionary[TaskState, int] = WeakKeyDictionary()
        self._generation: WeakKeyDictionary[TaskState, set[str]] = WeakKeyDictionary()
        """For each shuffle, the workers that were there when it was last cut short."""
        self._children: WeakKeyDictionary[TaskState, tuple[set[Key], int]] = WeakKeyDictionary()
        """For each parent, those done when it was last cut short, and the most that a run found."""

    def count(self, workers: Sequence[WorkerState]) -> StopReason | None:
        """These workers go at their walltime. Returns why no more jobs should follow, if so."""
        for ws in workers:
            offer, job = self._offers.of_worker(ws), self._offers.time_of(ws)
            self.cut_short(ws, list(ws.processing), offer, job)
        return self._count_shuffles({ws.address for ws in workers})

    def cut_short(
        self, ws: WorkerState, tasks: Sequence[TaskState], offer: Offer, job: JobTime
    ) -> None:
        moves, children = self._moves, self._parents.finished_children(tasks)
        for ts in tasks:
            if ts not in ws.executing or ts.state in _DONE or self._got_further(ts, children):
                continue
            seconds = ws.executing[ts]
            whole = job.is_whole(seconds + max(0, job.as_of - ws.last_seen))
            run = Run(offer=offer, seconds=seconds, had_whole_job=whole)
            needs = moves.next_step(ts, after_walltime, run)
            words = f"Task {abbreviated(ts.key)} was still running at its job's walltime"
            if needs is None:
                limit = f" of {offer.walltime:g} s" if math.isfinite(offer.walltime) else ""
                words += f"{limit}, after {seconds:.0f} s in a job that was new."
                moves.fail(ts, JobFailedError(f"{words} {moves.advice(ts, 'walltime', offer)}"))
            elif not moves.go_on(ts, needs, "walltime", offer):
                moves.say_once(ts, "again", f"{words}, and starts again in a job with more time.")

    def _got_further(self, ts: TaskState, children: Mapping[TaskState, set[Key]]) -> bool:
        """A task that starts tasks may take many jobs, so long as it finds their results again."""
        before, most_found = self._children.get(ts, (set(), 0))
        now, found = children.get(ts, set()), self._parents.children_found(ts)
        self._children[ts] = now, max(found, most_found)
        return not now <= before and (found > most_found or not before)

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
