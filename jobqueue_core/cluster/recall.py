"""Takes back the tasks that a paused worker has not started.

It would keep them, though one of its running tasks may wait for them. Only the worker can tell
which they are, since its heartbeats can overtake the news that a task has ended. So it is asked,
with the messages of Dask's work stealing.
"""

from __future__ import annotations

from typing import Any

from distributed import Scheduler
from distributed.scheduler import WorkerState

from jobqueue_core.cluster.workload import stimulus

_NOT_STARTED = ("waiting", "ready", "constrained", "released", None)


class Recall:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._mark = scheduler, stimulus()
        self._other_handler = scheduler.stream_handlers.get("steal-response")
        scheduler.stream_handlers["steal-response"] = self._answered

    def ask(self, ws: WorkerState) -> None:
        for ts in ws.processing - ws.executing.keys() - ws.long_running:
            message = {"op": "steal-request", "key": ts.key, "stimulus_id": self._mark}
            self._scheduler.worker_send(ws.address, message)

    def _answered(self, **answer: Any) -> None:
        if answer["stimulus_id"] != self._mark:
            if self._other_handler:
                self._other_handler(**answer)
        elif answer["state"] in _NOT_STARTED:
            ts = self._scheduler.tasks.get(answer["key"])
            if ts and ts.processing_on and ts.processing_on.address == answer["worker"]:
                self._scheduler.transitions({ts.key: "released"}, stimulus())
