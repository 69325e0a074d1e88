"""Takes back the tasks that a paused worker has not started.

It would keep them, though one of its running tasks may wait for them. Only the worker can tell
which they are, since its heartbeats can overtake the news that a task has ended. So it is asked,
with the messages of Dask's work stealing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distributed import Scheduler
from distributed.scheduler import WorkerState

from jobqueue_core.dask_features import RECLAIMING, Features
from jobqueue_core.tasks.workload import stimulus

_NOT_STARTED = ("waiting", "ready", "constrained", "released", None)


class TaskReclaimer:
    """Asks workers for such tasks, and releases those that they give back."""

    def __init__(self, scheduler: Scheduler, features: Features) -> None:
        self._scheduler, self._features = scheduler, features
        self._stimulus = stimulus()
        """Tells our questions from those of work stealing."""
        self._listening = False
        self._other_handler: Callable[..., object] | None = None

    def ask(self, ws: WorkerState) -> None:
        if not self._features.has(RECLAIMING):
            return
        if not self._listening:
            handlers, self._listening = self._scheduler.stream_handlers, True
            self._other_handler = handlers.get("steal-response")
            handlers["steal-response"] = self._answered
        for ts in ws.processing - ws.executing.keys() - ws.long_running:
            message = {"op": "steal-request", "key": ts.key, "stimulus_id": self._stimulus}
            self._scheduler.worker_send(ws.address, message)

    def _answered(self, **answer: Any) -> None:
        if answer["stimulus_id"] != self._stimulus:
            if self._other_handler:
                self._other_handler(**answer)
        elif answer["state"] in _NOT_STARTED:
            ts = self._scheduler.tasks.get(answer["key"])
            if ts and ts.processing_on and ts.processing_on.address == answer["worker"]:
                self._scheduler.transitions({ts.key: "released"}, stimulus())
