"""Stops a leaving worker from getting tasks, and takes back those that it has not started."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import WorkerState

from jobqueue_core.dask_features import Feature
from jobqueue_core.tasks import stimulus

PAUSING = Feature(
    "a job that is about to leave still gets new tasks, and leaves more slowly",
    {
        "scheduler:handle_worker_status_change": "Stops tasks from being sent to a worker.",
        "scheduler:worker_send": "Tells the worker. retire_workers() would not wait for tasks.",
        "scheduler:stream_handlers": "Patched, to hear the answers to our `steal-request`s.",
        "scheduler:transitions": "Releases a task that a worker gave back.",
        "distributed.scheduler:WorkerState.executing": "The tasks that have started.",
        "distributed.scheduler:WorkerState.long_running": "So have these.",
    },
)

_NOT_STARTED = ("waiting", "ready", "constrained", "released", None)


class WorkerControl:
    """What Dask's public names can do to a worker, which is only to close it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def pause(self, ws: WorkerState) -> None:
        """Send it no more tasks."""

    def reclaim_tasks(self, ws: WorkerState) -> None:
        """A paused worker would keep them, though one of its running tasks may wait for them."""

    def close(self, ws: WorkerState, *, with_nanny: bool = True) -> None:
        self._scheduler.close_worker(ws.address)


class PausingControl(WorkerControl):
    """The same in full. It needs `PAUSING`."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._stimulus = stimulus()
        """Tells our questions from those of work stealing."""
        handlers = scheduler.stream_handlers
        self._other_handler: Callable[..., object] | None = handlers.get("steal-response")
        handlers["steal-response"] = self._answered

    def pause(self, ws: WorkerState) -> None:
        if ws.status in (Status.running, Status.paused):
            status, cause = Status.closing_gracefully, stimulus()
            self._scheduler.handle_worker_status_change(status, ws, cause)
            message = {"op": "worker-status-change", "status": status.name, "stimulus_id": cause}
            self._scheduler.worker_send(ws.address, message)

    def reclaim_tasks(self, ws: WorkerState) -> None:
        # Only the worker can tell which have not started, since its heartbeats can overtake the
        # news that a task has ended. So it is asked, with the messages of Dask's work stealing.
        for ts in ws.processing - ws.executing.keys() - ws.long_running:
            message = {"op": "steal-request", "key": ts.key, "stimulus_id": self._stimulus}
            self._scheduler.worker_send(ws.address, message)

    def close(self, ws: WorkerState, *, with_nanny: bool = True) -> None:
        # Dask's own close would wait half a minute for tasks that nobody will collect.
        message = {"op": "close", "reason": "jobqueue-dismissed", "executor_wait": False}
        self._scheduler.worker_send(ws.address, message | {"nanny": with_nanny})

    def _answered(self, **answer: Any) -> None:
        if answer["stimulus_id"] != self._stimulus:
            if self._other_handler:
                self._other_handler(**answer)
        elif answer["state"] in _NOT_STARTED:
            ts = self._scheduler.tasks.get(answer["key"])
            if ts and ts.processing_on and ts.processing_on.address == answer["worker"]:
                self._scheduler.transitions({ts.key: "released"}, stimulus())
