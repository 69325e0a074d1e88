"""The Dask scheduler's tasks, whichever pool they may come to run in."""

from __future__ import annotations

import functools
import itertools
import pickle
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from distributed import Scheduler
from distributed.scheduler import TaskState

Needs = tuple[tuple[str, float], ...]
"""The resources that a task asks for."""

_TASKS_SAMPLED = 10_000
_UNKNOWN_DURATION = 0.5


def stimulus() -> str:
    return f"jobqueue-{uuid.uuid4().hex}"


def needs_of(ts: TaskState) -> Needs:
    return tuple(sorted((ts.resource_restrictions or {}).items()))


def fail(scheduler: Scheduler, ts: TaskState, error: Exception, **details: str) -> None:
    cause = stimulus()
    details |= {"exception": pickle.dumps(error), "cause": ts.key}  # type: ignore[dict-item]
    scheduler.transitions(scheduler.transition(ts.key, "erred", cause, **details), cause)


class Workload:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    @property
    def workers(self) -> int:
        return len(self._scheduler.workers)

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    def by_needs(self) -> dict[Needs, tuple[int, float]]:
        """How many tasks run or could run, and for how many seconds in all."""
        scheduler = self._scheduler
        counts: dict[Needs, int] = defaultdict(int)
        seconds: dict[Needs, float] = defaultdict(float)
        assigned = (ts for ws in scheduler.workers.values() for ts in ws.processing)
        for tasks in (scheduler.queued, scheduler.unrunnable, assigned):
            for ts in itertools.islice(tasks, _TASKS_SAMPLED):
                known = max(ts.prefix.duration_average, ts.prefix.max_exec_time)
                counts[needs_of(ts)] += 1
                seconds[needs_of(ts)] += known if known > 0 else _UNKNOWN_DURATION
        return {needs: (count, seconds[needs]) for needs, count in counts.items()}

    def fail_waiting_tasks(self, why: Callable[[Mapping[str, float]], Exception | None]) -> None:
        """``why`` gives the error for tasks with these needs, if they are to fail."""
        scheduler = self._scheduler
        error_for = functools.cache(lambda needs: why(dict(needs)))
        queued = scheduler.queued if error_for(()) else ()  # Those need no resources.
        for ts in [*scheduler.unrunnable, *queued]:
            if ts.state in ("no-worker", "queued") and (error := error_for(needs_of(ts))):
                fail(scheduler, ts, error)

    def before_scatter(self, wait: Callable[[float | None], Awaitable[None]]) -> None:
        """Scattering needs a worker but makes no task, so nothing else would notice it."""
        scatter = self._scheduler.handlers["scatter"]

        async def handler(**message: Any) -> Any:
            if not self.running:
                await wait(message.get("timeout"))
            return await scatter(**message)

        self._scheduler.handlers["scatter"] = handler
