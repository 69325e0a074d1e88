"""The Dask scheduler's load in full, from its own queue and our lines."""

from __future__ import annotations

import itertools
import pickle
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from jobqueue_core.dask_features import Feature
from jobqueue_core.tasks.lines import Line, Lines
from jobqueue_core.tasks.needs import NOTHING, Needs
from jobqueue_core.tasks.offers import Offers
from jobqueue_core.tasks.parents import Parents
from jobqueue_core.tasks.placement import Placement
from jobqueue_core.tasks.scattering import wait_before_scatter
from jobqueue_core.tasks.shares import Load
from jobqueue_core.tasks.workload import Workload, stimulus

QUEUES = Feature(
    "pools do not adapt separately, and tasks that no worker will ever run are not failed",
    {
        "scheduler:queued": "The tasks that wait for a free thread.",
        "scheduler:unrunnable": "The tasks that wait for a suitable worker.",
        "scheduler:task_prefixes": "The kinds of task.",
        "scheduler:task_groups": "The same, for as long as they have tasks.",
        "scheduler:_task_prefix_count_global": "The same, while a worker has any of their tasks.",
        "distributed.scheduler:TaskPrefix.duration_average": "How long a kind of task takes.",
        "distributed.scheduler:TaskPrefix.max_exec_time": "The same, while none has finished.",
        "distributed.scheduler:WorkerState.long_running": "The tasks that hold no thread.",
        "scheduler:transition": "Moves a task to `erred`.",
        "scheduler:transitions": "Passes that on to the tasks that depend on it.",
        "scheduler:stimulus_retry": "What Client.retry() calls.",
        "scheduler:handlers.retry": "Patched, since a client fails on keys that it does not have.",
        "scheduler:handlers.scatter": "Patched, since scattering needs a worker but makes no task.",
        "scheduler:stream_handlers.update-graph": "Patched, to hear which task starts others.",
        "scheduler:remove_client": "Patched, to keep what those have done.",
    },
)

# Of each queue, this many tasks stand for the rest.
_SAMPLE = 100
# Dask's own guess for a kind of task that it has not seen, in seconds.
_UNKNOWN_DURATION = 0.5
# A run that is longer than this fraction of the walltime is an exception, which no margin is for.
_EXCEPTIONAL = 0.5


class QueueWorkload(Workload):
    """It needs `QUEUES`. Tasks that nothing can run do not count."""

    def __init__(
        self,
        scheduler: Scheduler,
        lines: Lines,
        placement: Placement,
        parents: Parents,
        offers: Offers,
    ) -> None:
        super().__init__(scheduler)
        self._lines, self._placement, self._parents = lines, placement, parents
        self._offers = offers
        scheduler.handlers["retry"] = self._retry

    def busy(self) -> bool:
        scheduler = self._scheduler
        if not scheduler.tasks:
            return self.has_tasks
        if scheduler.queued or any(self._hopeful_lines()):
            return True
        return any(ws.processing for ws in scheduler.workers.values())

    def lacks_workers(self) -> bool:
        if self._scheduler.queued and not self._scheduler.running:
            return True
        return any(not line.has_workers for line in self._hopeful_lines())

    def work_waits(self) -> bool:
        if self._scheduler.queued or any(self._hopeful_lines()):
            return True
        running = self._scheduler.running
        return any(len(ws.processing) - len(ws.long_running) > ws.nthreads for ws in running)

    def longest_task(self, walltime: float | None) -> float:
        parents, longest = self._parents.kinds, 0.0  # Parents take as long as their children.
        scheduler = self._scheduler
        seceded = {ts.prefix.name for ws in scheduler.workers.values() for ts in ws.long_running}
        for name in seceded.union(scheduler._task_prefix_count_global) - parents:
            kind = scheduler.task_prefixes[name]
            is_exception = walltime and kind.max_exec_time > _EXCEPTIONAL * walltime
            usual = is_exception and kind.duration_average > 0
            longest = max(longest, kind.duration_average, 0 if usual else kind.max_exec_time)
        return longest

    def has_needs(self) -> bool:
        lines = self._lines
        return bool(self._placement.placed) or any(lines.needs_of(n) != NOTHING for n in lines)

    def by_needs(self) -> Load:
        load: dict[Needs, tuple[int, float]] = defaultdict(lambda: (0, 0))

        def add(needs: Needs, count: int, seconds_each: float) -> None:
            needs = needs._replace(places=frozenset(), held=False)
            if count:
                load[needs] = load[needs][0] + count, load[needs][1] + count * seconds_each

        add(NOTHING, bool(self._waiting_scatters), _UNKNOWN_DURATION)  # Like one small task.
        add(NOTHING, len(self._scheduler.queued), _mean_duration(self._scheduler.queued))
        for line in self._hopeful_lines():
            needs = self._lines.needs_of(line)
            if line.has_workers or not needs.places:  # A new job would be somewhere else.
                add(needs, len(line.tasks), _mean_duration(line.tasks))
        for ws in self._scheduler.workers.values():
            placed = self._placement.placed.get(ws, {})
            for ts, needs in placed.items():
                add(needs, 1, _mean_duration([ts]))
            add(NOTHING, len(ws.processing) - len(placed), _mean_duration(ws.processing))
        return load

    def running_in(self, pools: Collection[str]) -> Mapping[Needs, int]:
        running: Counter[Needs] = Counter()
        for ws in self._scheduler.workers.values():
            if ws.processing and self._offers.of_worker(ws).pool in pools:
                placed = self._placement.placed.get(ws, {})
                for needs in itertools.islice(placed.values(), ws.nthreads):
                    running[needs._replace(places=frozenset())] += 1
                running[NOTHING] += max(0, min(len(ws.processing), ws.nthreads) - len(placed))
        return running

    def fail(self, ts: TaskState, error: Exception, **details: Any) -> None:
        scheduler, cause = self._scheduler, stimulus()
        details |= {
            "exception": pickle.dumps(error),
            "exception_text": repr(error),
            "cause": ts.key,
        }
        scheduler.transitions(scheduler.transition(ts.key, "erred", cause, **details), cause)

    def fail_waiting_tasks(self, error: Exception) -> None:
        waiting = [ts for line in self._hopeful_lines() for ts in line.tasks]
        for ts in [*waiting, *self._scheduler.queued]:
            if ts.state in ("no-worker", "queued"):
                self.fail(ts, error)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if start == "erred":
            self.given_up.discard(key)

    def before_scatter(self, wait: Callable[[float | None], Awaitable[None]]) -> None:
        async def wait_for_a_worker(timeout: float | None) -> None:
            self.arrivals += 1
            if not self.running_workers:
                self._waiting_scatters += 1
                try:
                    await wait(timeout)
                finally:
                    self._waiting_scatters -= 1

        wait_before_scatter(self._scheduler, wait_for_a_worker)

    def _retry(self, keys: Collection[Key], client: str | None = None) -> list[Key]:
        """Dask would also name the failed tasks behind these, and the client raise ``KeyError``."""
        scheduler = self._scheduler
        retried, caller = (
            scheduler.stimulus_retry(keys, client),
            scheduler.clients.get(client or ""),
        )
        return [
            key for key in retried if not caller or scheduler.tasks.get(key) in caller.wants_what
        ]

    def _hopeful_lines(self) -> Iterator[Line]:
        return (line for line in self._lines if line.stuck_since is None)


def _mean_duration(tasks: Collection[TaskState]) -> float:
    kinds = [ts.prefix for ts in itertools.islice(tasks, _SAMPLE)]
    known = (max(kind.duration_average, kind.max_exec_time) for kind in kinds)
    return sum(each if each > 0 else _UNKNOWN_DURATION for each in known) / max(1, len(kinds))
