"""The Dask scheduler's tasks, whichever pool they may come to run in."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import pickle
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import dask.config
from dask.typing import Key
from dask.utils import parse_timedelta
from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import TaskState

from jobqueue_core.dask_features import Feature
from jobqueue_core.errors import BudgetError

QUEUES = Feature(
    "pools do not adapt separately, and tasks that no worker will ever run are not failed",
    {
        "scheduler:queued": "The tasks that wait for a free thread.",
        "scheduler:unrunnable": "The tasks that wait for a suitable worker.",
        "scheduler:task_prefixes": "The kinds of task.",
        "distributed.scheduler:TaskPrefix.duration_average": "How long a kind of task takes.",
        "distributed.scheduler:TaskPrefix.max_exec_time": "The same, while none has finished.",
        "distributed.scheduler:WorkerState.long_running": "The tasks that hold no thread.",
        "scheduler:transition": "Moves a task to `erred`.",
        "scheduler:transitions": "Passes that on to the tasks that depend on it.",
        "scheduler:stimulus_retry": "What Client.retry() calls.",
        "scheduler:handlers.scatter": "Patched, since scattering needs a worker but makes no task.",
    },
)

Needs = tuple[tuple[str, float], ...]
"""The resources that a task asks for."""
Load = dict[Needs, tuple[int, float]]
"""How many such tasks run or could run, and for how many seconds in all."""

# Enough to call for any number of jobs, without holding up the event loop.
_TASKS_SAMPLED = 10_000
# Dask's own guess for a kind of task that it has not seen, in seconds.
_UNKNOWN_DURATION = 0.5
# Dask sends to clients in batches, these seconds apart, and each takes some turns of the loop.
_BATCH_INTERVAL, _TURNS_TO_REACH_A_CLIENT = 0.01, 20


def stimulus() -> str:
    """Dask wants an id for the cause of each change."""
    return f"jobqueue-{uuid.uuid4().hex}"


async def clients_have_heard() -> None:
    """Give the Dask scheduler's latest news the time to reach its clients."""
    for _ in range(_TURNS_TO_REACH_A_CLIENT):
        await asyncio.sleep(_BATCH_INTERVAL)


class Workload(SchedulerPlugin):
    """Reads the load of a Dask scheduler, as far as its public names tell. See `QueueWorkload`."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.arrivals = 0
        """How often clients have sent tasks or data. It shows work that came and went unseen."""
        self._clients: set[str] = set()
        self._errors_for_lost: list[Exception] = []
        self._waiting_scatters = 0
        scheduler.add_plugin(self, name="jobqueue-workload")

    def update_graph(self, scheduler: Scheduler, **details: Any) -> None:
        self.arrivals += 1

    @property
    def is_open(self) -> bool:
        return self._scheduler.status is Status.running

    @property
    def workers(self) -> int:
        return len(self._scheduler.workers)

    @property
    def running_workers(self) -> int:
        return len(self._scheduler.running)

    @property
    def has_tasks(self) -> bool:
        return bool(self._scheduler.tasks or self._waiting_scatters)

    @property
    def has_clients(self) -> bool:
        """Whether any is connected, other than those that tasks have left in their workers."""
        return any(not name.startswith("Client-worker") for name in self._clients)

    def add_client(self, scheduler: Scheduler, client: str) -> None:
        self._clients.add(client)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._clients.discard(client)

    @property
    def holds_results(self) -> bool:
        return any(ws.has_what for ws in self._scheduler.workers.values())

    @property
    def holds_actors(self) -> bool:
        return any(ws.actors for ws in self._scheduler.workers.values())

    def dasks_estimate(self, target_duration: float) -> int:
        """Workers needed for the whole cluster. While there is none, Dask counts threads."""
        needed: int = self._scheduler.adaptive_target(target_duration)
        return max(needed, 1) if self._waiting_scatters else needed

    @contextlib.contextmanager
    def failing_lost_results(self, error: Exception) -> Iterator[None]:
        """On an idle cluster, fail what the removal of a worker would have computed again."""
        self._errors_for_lost.append(error)
        try:
            yield
        finally:
            self._errors_for_lost.remove(error)

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        """At once, before any pool takes those tasks for new work."""
        if self._errors_for_lost:
            self.fail_waiting_tasks(lambda needs: self._errors_for_lost[0])

    def busy(self) -> bool:
        """Whether tasks wait or run."""
        return self.has_tasks

    def lacks_workers(self) -> bool:
        """Whether there are tasks that none of the present workers will run."""
        return self.has_tasks and not self._scheduler.running

    def work_waits(self) -> bool:
        """Whether one more worker would have a task to run."""
        return False

    def longest_task(self) -> float:
        """Seconds that the slowest kind of task now in hand has been seen to take."""
        return 0

    def by_needs(self) -> Load | None:
        """None if that cannot be told."""
        return None

    def fail(self, ts: TaskState, error: Exception, **details: Any) -> None:
        """Make a task, and all that depend on it, raise ``error``."""

    def fail_waiting_tasks(self, why: Callable[[Mapping[str, float]], Exception | None]) -> None:
        """``why`` gives the error for tasks with these needs, if they are to fail."""

    def retry_unpaid_tasks(self) -> None:
        """Make the futures that a `BudgetError` failed, and their dependents, pending again."""

    def before_scatter(self, wait: Callable[[float | None], Awaitable[None]]) -> None:
        """Have ``scatter`` await this whenever there is no worker, with the user's own timeout."""


class QueueWorkload(Workload):
    """The same in full, from the Dask scheduler's own queues. It needs `QUEUES`."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._unpaid: set[Key] = set()
        """The tasks that were failed for want of a budget."""

    def busy(self) -> bool:
        scheduler = self._scheduler
        if not scheduler.tasks:
            return self.has_tasks
        if scheduler.queued or scheduler.unrunnable:
            return True
        return any(ws.processing for ws in scheduler.workers.values())

    def lacks_workers(self) -> bool:
        scheduler = self._scheduler
        return bool(scheduler.unrunnable or (scheduler.queued and not scheduler.running))

    def work_waits(self) -> bool:
        scheduler = self._scheduler
        if scheduler.queued or (scheduler.unrunnable and not scheduler.running):
            return True
        return any(
            len(ws.processing) - len(ws.long_running) > ws.nthreads for ws in scheduler.running
        )

    def longest_task(self) -> float:
        kinds = self._scheduler.task_prefixes.values()
        in_hand = (kind for kind in kinds if kind.states.get("processing"))
        return max((max(kind.duration_average, kind.max_exec_time) for kind in in_hand), default=0)

    def by_needs(self) -> Load:
        scheduler = self._scheduler
        counts: dict[Needs, int] = defaultdict(int)
        seconds: dict[Needs, float] = defaultdict(float)
        if self._waiting_scatters:  # Like one small task, they need any one worker.
            counts[()], seconds[()] = 1, _UNKNOWN_DURATION
        assigned = (ts for ws in scheduler.workers.values() for ts in ws.processing)
        for tasks in (scheduler.queued, scheduler.unrunnable, assigned):
            for ts in itertools.islice(tasks, _TASKS_SAMPLED):
                known = max(ts.prefix.duration_average, ts.prefix.max_exec_time)
                counts[_needs_of(ts)] += 1
                seconds[_needs_of(ts)] += known if known > 0 else _UNKNOWN_DURATION
        return {needs: (count, seconds[needs]) for needs, count in counts.items()}

    def fail(self, ts: TaskState, error: Exception, **details: Any) -> None:
        scheduler, cause = self._scheduler, stimulus()
        details |= {"exception": pickle.dumps(error), "cause": ts.key}
        scheduler.transitions(scheduler.transition(ts.key, "erred", cause, **details), cause)

    def fail_waiting_tasks(self, why: Callable[[Mapping[str, float]], Exception | None]) -> None:
        scheduler = self._scheduler
        error_for = functools.cache(lambda needs: why(dict(needs)))
        queued = scheduler.queued if error_for(()) else ()  # Those need no resources.
        for ts in [*scheduler.unrunnable, *queued]:
            if ts.state in ("no-worker", "queued") and (error := error_for(_needs_of(ts))):
                self.fail(ts, error)
                if isinstance(error, BudgetError):
                    self._unpaid.add(ts.key)

    def retry_unpaid_tasks(self) -> None:
        tasks, keys, self._unpaid = self._scheduler.tasks, self._unpaid, set()
        if failed := [key for key in keys if key in tasks and tasks[key].state == "erred"]:
            self._scheduler.stimulus_retry(failed)

    def before_scatter(self, wait: Callable[[float | None], Awaitable[None]]) -> None:
        scatter = self._scheduler.handlers["scatter"]

        async def handler(**message: Any) -> Any:
            self.arrivals += 1
            if not self.running_workers:
                # A client fills in its timeout for connecting, which is no measure for a queue.
                default = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
                self._waiting_scatters += 1
                began = time.monotonic()
                try:
                    await wait(None if message["timeout"] == default else message["timeout"])
                finally:
                    self._waiting_scatters -= 1
                message["timeout"] -= time.monotonic() - began
            return await scatter(**message)

        self._scheduler.handlers["scatter"] = handler


def _needs_of(ts: TaskState) -> Needs:
    return tuple(sorted((ts.resource_restrictions or {}).items()))
