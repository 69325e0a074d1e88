"""Keeps Dask from blaming tasks for workers that the site took away.

Dask counts each unexpected loss of a worker against all of its tasks, and fails a task with
``KilledWorker`` at the fourth. Why a job ended is known only a poll later. So the count is taken
back then if the job was interrupted, and a task that has reached the limit is held until that is
settled.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.dask_features import Feature
from jobqueue_core.fleet import key_in
from jobqueue_core.tasks.deaths import Deaths
from jobqueue_core.tasks.workload import Workload, stimulus

EXCUSING = Feature(
    "tasks are blamed for workers that were pre-empted",
    {
        "scheduler:remove_worker": "Patched, to hold a task that it would fail.",
        "scheduler:handlers.unregister": "The same, as a nanny calls it.",
        "scheduler:allowed_failures": "The limit.",
        "scheduler:transitions": "Takes a held task off its worker, and lets it go again.",
        "distributed.scheduler:TaskState.suspicious": "The count.",
        "scheduler:get_events": "Tells which workers their nannies killed for their memory.",
    },
)

# Seconds after which a loss that nothing has explained stays counted.
_SETTLED_AFTER = 90
_NOWHERE = {"held-by-jobqueue"}


@dataclass
class _Loss:
    """One worker that ended unexpectedly."""

    at: float
    worker: WorkerState
    tasks: list[TaskState]


@dataclass
class _Hold:
    """What a held task is to get back, and the last worker that died with it."""

    restrictions: tuple[set[str] | None, set[str] | None, bool]
    worker: WorkerState


class Blame(SchedulerPlugin):
    """Follows the losses of workers in the jobs of these pools."""

    def __init__(
        self,
        scheduler: Scheduler,
        workload: Workload,
        pool_ids: list[str],
        deaths: Deaths,
    ) -> None:
        self._scheduler, self._workload, self._deaths = scheduler, workload, deaths
        self._prefixes = tuple(f"{pool_id}-" for pool_id in pool_ids)
        self._unsettled: dict[str, list[_Loss]] = {}
        self._held: dict[TaskState, _Hold] = {}

    def settle(self, key: str, *, excused: bool) -> None:
        """It is now known why this job lost its workers."""
        losses = self._unsettled.pop(key, ())
        self._deaths.examine(key, {loss.worker: loss.tasks for loss in losses}, excused=excused)
        for loss in losses:
            for ts in loss.tasks if excused else ():
                ts.suspicious -= 1

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        """A nanny has restarted it, so the job itself was never in trouble."""
        self.settle(key_in(str(scheduler.workers[worker].name)), excused=False)

    def review(self) -> None:
        """Let held tasks go on, or fail them."""
        for key, losses in list(self._unsettled.items()):
            if time.monotonic() - losses[-1].at >= _SETTLED_AFTER:
                self.settle(key, excused=False)
        if not self._held:
            return
        allowed = self._scheduler.allowed_failures
        in_doubt = {ts for each in self._unsettled.values() for loss in each for ts in loss.tasks}
        for ts, hold in list(self._held.items()):
            if self._deaths.is_examining(ts):
                continue
            if ts.suspicious <= allowed or ts.state not in ("no-worker", "waiting"):
                self._release(ts)
                if ts.state == "no-worker":
                    self._scheduler.transitions({ts.key: "released"}, stimulus())
            elif ts not in in_doubt and ts.state == "no-worker":  # Dask cannot fail a waiting one.
                self._release(ts)
                self._workload.fail(ts, self._deaths.error_for(ts, hold.worker))

    def install(self) -> None:
        """Until then it hears of no loss, and so does nothing."""
        scheduler: Any = self._scheduler
        original = scheduler.remove_worker

        async def remove_worker(address: str, **details: Any) -> Any:
            ws = scheduler.workers.get(address)
            if ws and not details.get("expected") and str(ws.name).startswith(self._prefixes):
                self._note_loss(ws)
            return await original(address, **details)

        scheduler.remove_worker = scheduler.handlers["unregister"] = remove_worker
        scheduler.add_plugin(self, name="jobqueue-blame")

    def _note_loss(self, ws: WorkerState) -> None:
        tasks = list(ws.processing)
        if tasks:
            self._unsettled.setdefault(key_in(str(ws.name)), []).append(
                _Loss(time.monotonic(), ws, tasks)
            )
        at_limit = [ts for ts in tasks if ts.suspicious >= self._scheduler.allowed_failures]
        for ts in at_limit:
            restrictions = ts.worker_restrictions, ts.host_restrictions, ts.loose_restrictions
            self._held[ts] = _Hold(restrictions, ws.clean())
            ts.worker_restrictions, ts.host_restrictions = set(_NOWHERE), None
            ts.loose_restrictions = False
            ts.suspicious += 1  # Dask counts the others.
        self._scheduler.transitions({ts.key: "released" for ts in at_limit}, stimulus())

    def _release(self, ts: TaskState) -> None:
        restrictions = self._held.pop(ts).restrictions
        ts.worker_restrictions, ts.host_restrictions, ts.loose_restrictions = restrictions
