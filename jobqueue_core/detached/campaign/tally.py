"""Counts a cluster's tasks for ``jobqueue status``, across all of its owners."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from jobqueue_core.errors import abbreviated
from jobqueue_core.tasks import Workload

_ERRORS_KEPT, _ERROR_LENGTH = 10, 1000
# The time left is judged by the pace of about this many seconds.
_RECENT, _BETWEEN_SAMPLES = 3600, 5


class Tally:
    """Dask knows the tasks that it still has. Those that it has forgotten are counted here."""

    def __init__(self, scheduler: Scheduler, workload: Workload, earlier: dict[str, Any]) -> None:
        self._scheduler, self._workload = scheduler, workload
        self._done, self._failed = earlier.get("done", 0), earlier.get("failed", 0)
        self._errors: list[str] = earlier.get("errors", [])
        self._failing: dict[Key, str] = {}
        self.let_go: set[Key] = set()
        """The sources of errors of ``fire_and_forget`` tasks, which no later owner will have."""
        self.passed_over: set[Key] = set()
        """Those that Dask has released unrun, since all that needed them has failed."""
        self._samples: deque[tuple[float, int]] = deque(maxlen=_RECENT // _BETWEEN_SAMPLES)

    def failed(self, ts: TaskState, at: float | None) -> None:
        when = f" at {time.strftime('%a %H:%M', time.localtime(at))}" if at else ""
        self._failing[ts.key] = f"{abbreviated(ts.key)} failed{when}: {ts.exception_text}"[
            :_ERROR_LENGTH
        ]

    def restored(self, failed: Iterable[TaskState]) -> None:
        """The Dask scheduler has just been given the saved tasks."""
        for ts in failed:
            self.failed(ts, None)
        tasks = self._scheduler.tasks.values()
        self.passed_over = {ts.key for ts in tasks if ts.state == "released" and ts.nbytes < 0}

    def retried(self, ts: TaskState) -> None:
        self._failing.pop(ts.key, None)

    def forgotten(self, ts: TaskState) -> None:
        """An error that the user has let go of is no longer news. Of a detached task, it is."""
        error = self._failing.pop(ts.key, None)
        was_detached = ts.key in self.let_go
        self.let_go.discard(ts.key)
        if error and was_detached:
            self._failed += 1
            self._errors = [*self._errors, error][-_ERRORS_KEPT:]
        elif not error and ts.nbytes >= 0 and ts.run_spec:
            self._done += 1

    def to_save(self) -> dict[str, Any]:
        held = [self._failing[key] for key in self.let_go & self._failing.keys()]  # By a client.
        errors = [*self._errors, *sorted(held)][-_ERRORS_KEPT:]
        return {"done": self._done, "failed": self._failed + len(held), "errors": errors}

    def figures(self) -> dict[str, Any]:
        states: Counter[str] = Counter()
        for group in self._scheduler.task_groups.values():
            states.update(group.states)
        workers = self._scheduler.workers.values()
        running = sum(min(len(ws.processing), ws.nthreads + len(ws.long_running)) for ws in workers)
        waiting = sum(states[name] for name in ("waiting", "queued", "no-worker", "processing"))
        if self._workload.given_up:  # These, and what depends on them, run once there is a job.
            waiting += states["erred"] - len(self._failing) + len(self.passed_over)
        done = self._done + states["memory"] + states["released"] - len(self.passed_over)
        newest = list(self._failing.values())[-_ERRORS_KEPT:]
        return {
            "done": done,
            "running": running,
            "waiting": waiting - running,
            "failed": self._failed + len(self._failing),
            "errors": [*self._errors, *newest][-_ERRORS_KEPT:],
            "seconds_left": self._seconds_left(done, waiting, running),
        }

    def _seconds_left(self, done: int, to_do: int, running: int) -> int | None:
        samples, now = self._samples, time.monotonic()
        if not to_do:
            samples.clear()
        elif (samples or running) and (not samples or now - samples[-1][0] >= _BETWEEN_SAMPLES):
            samples.append((now, done))
        if not samples or done <= samples[0][1]:
            return None
        return round(to_do * (now - samples[0][0]) / (done - samples[0][1]))
