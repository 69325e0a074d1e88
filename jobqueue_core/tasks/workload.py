"""The Dask scheduler's load, as far as its public names tell. ``queues.py`` knows more."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import TaskState

from jobqueue_core.tasks.given_up import GivenUp
from jobqueue_core.tasks.needs import Needs
from jobqueue_core.tasks.shares import Load

# Dask sends to clients in batches, these seconds apart, and each takes some turns of the loop.
_BATCH_INTERVAL, _TURNS_TO_REACH_A_CLIENT = 0.01, 20
_LONGEST_SLICE = 0.05


def stimulus() -> str:
    """Dask wants an id for the cause of each change."""
    return f"jobqueue-{uuid.uuid4().hex}"


async def clients_have_heard() -> None:
    """Give the Dask scheduler's latest news the time to reach its clients."""
    for _ in range(_TURNS_TO_REACH_A_CLIENT):
        await asyncio.sleep(_BATCH_INTERVAL)


async def in_slices(work: Callable[[TaskState], object], tasks: Iterable[TaskState]) -> None:
    """However many they are, the Dask scheduler goes on meanwhile."""
    until = time.monotonic() + _LONGEST_SLICE
    for ts in tasks:
        work(ts)
        if time.monotonic() >= until:
            await asyncio.sleep(0)
            until = time.monotonic() + _LONGEST_SLICE


class Workload(SchedulerPlugin):
    """What waits and runs, whichever pool it may come to run in."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.arrivals = 0
        """How often clients have sent tasks or data. It shows work that came and went unseen."""
        self.given_up = GivenUp(scheduler)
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
            self.fail_waiting_tasks(self._errors_for_lost[0])

    def busy(self) -> bool:
        """Whether tasks wait or run."""
        return self.has_tasks

    def lacks_workers(self) -> bool:
        """Whether there are tasks that none of the present workers will run."""
        return self.has_tasks and not self._scheduler.running

    def work_waits(self) -> bool:
        """Whether one more worker would have a task to run."""
        return False

    def longest_task(self, walltime: float | None) -> float:
        """Seconds that the slowest kind of task now in hand takes, in a pool with this walltime."""
        return 0

    def has_needs(self) -> bool:
        """Whether any task asks for more than a thread."""
        return False

    def by_needs(self) -> Load | None:
        """None if that cannot be told."""
        return None

    def running_in(self, pools: Collection[str]) -> Mapping[Needs, int]:
        """The tasks of that load which already have a thread in these pools."""
        return {}

    def fail(self, ts: TaskState, error: Exception, **details: Any) -> None:
        """Make a task, and all that depend on it, raise ``error``."""

    def fail_waiting_tasks(self, error: Exception) -> None:
        """All that could run, were there a worker."""

    def before_scatter(self, wait: Callable[[float | None], Awaitable[None]]) -> None:
        """Have ``scatter`` await this whenever there is no worker, with the user's own timeout."""
