"""Sees the workers of one pool's jobs out of the cluster, and counts what that has cost."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable

from distributed.scheduler import WorkerState

from jobqueue_core.errors import JobFailedError
from jobqueue_core.fleet import Cause, Drain, Evict, Fleet
from jobqueue_core.host.clock import now
from jobqueue_core.results.drainer import JobWorkers
from jobqueue_core.results.results import Results
from jobqueue_core.tasks import Tasks

# Seconds between two rounds of saving results, while the tasks of a threatened job still run.
_BETWEEN_SAVES = 1
_WHAT_TO_SET = "Choose a park_directory= that has the room, or raise park_limit=."


class Departures:
    """Carries out `Drain`, `Evict` and `Dismiss`."""

    def __init__(
        self,
        fleet: Fleet,
        workers_of: Callable[[str], list[WorkerState]],
        results: Results,
        tasks: Tasks,
    ) -> None:
        """``workers_of`` gives the workers that the job with a key has just now."""
        self._fleet, self._workers_of = fleet, workers_of
        self._results, self._tasks = results, tasks
        self._orders: dict[str, Drain] = {}

    def take(self, order: Drain) -> bool:
        """Note the terms of a drain, and say whether it has yet to be started."""
        is_new = order.key not in self._orders
        self._orders[order.key] = order
        return is_new

    async def drain(self, key: str) -> None:
        workers = functools.partial(self._workers_of, key)
        arrivals = self._tasks.workload.arrivals
        try:
            await self._save_work(key, workers)
        finally:  # The job must leave even if that fails.
            order = self._orders.pop(key)
            if self._is_closing():
                await self._results.drainer.shut_down(workers, why_lost="")
            elif order.cause is Cause.IDLE and arrivals == self._tasks.workload.arrivals:
                await self._leave_idle(workers)
            else:
                await self._leave(order, workers)
            self._tasks.job_ended(key, Cause.INTERRUPTION)  # It may have been killed meanwhile.

    async def evict(self, order: Evict) -> None:
        self._tasks.job_ended(order.key, order.cause)
        await self._results.drainer.evict(functools.partial(self._workers_of, order.key))
        if order.cause is Cause.WALLTIME and self._tasks.workload.busy():
            self._count_setback(order, "Raise walltime=, or let jobs be drained before it.")

    async def dismiss(self, key: str) -> None:
        await self._results.drainer.shut_down(functools.partial(self._workers_of, key))

    async def _save_work(self, key: str, workers: JobWorkers) -> None:

        def tasks_may_run() -> bool:
            return self._results.jobs_are_wanted() and now() < self._orders[key].finish_by

        def seconds_left() -> float:
            return 0 if self._is_closing() else self._orders[key].leave_by - now()

        def a_worker_may_come() -> bool:
            return self._results.jobs_are_wanted() and self._orders[key].cause is not Cause.IDLE

        def serves_a_parent() -> bool:
            """Its children would wait for a worker, and it would wait for them."""
            has_time = tasks_may_run() and not self._orders[key].urgent
            is_alone = not self._results.drainer.others_take_tasks(workers)
            return has_time and is_alone and self._tasks.has_parent(workers())

        while serves_a_parent():
            await asyncio.sleep(_BETWEEN_SAVES / 4)
        finishing = asyncio.ensure_future(
            self._results.drainer.finish_tasks(workers, tasks_may_run)
        )
        has_saved = False
        try:
            while not (await asyncio.wait([finishing], timeout=_BETWEEN_SAVES))[0]:
                # A task may use up its time, and leave little for what was finished before it.
                if self._orders[key].urgent or not has_saved:
                    await self._results.drainer.save_results(workers, seconds_left, lambda: False)
                    has_saved = True
            finishing.result()
        finally:
            finishing.cancel()
        if any(ws.actors for ws in workers()) and self._results.jobs_are_wanted():
            message = "A job that must leave holds Dask actors, which cannot move and are lost."
            self._results.warn(message)
        await self._results.drainer.save_results(workers, seconds_left, a_worker_may_come)

    async def _leave(self, order: Drain, workers: JobWorkers) -> None:
        at_walltime = order.cause is Cause.WALLTIME and self._results.jobs_are_wanted()
        set_back = at_walltime and self._results.drainer.would_lose_work(workers)
        if at_walltime and (reason := self._tasks.reach_walltime(workers())):
            self._fleet.stop(reason)
        obstacle = self._results.parking.obstacle()
        await self._results.drainer.shut_down(workers, _why_lost(obstacle))
        if set_back:
            advice = "Raise walltime=."
            if obstacle:
                advice = (
                    f"Each lost its results, since {obstacle}. {_WHAT_TO_SET} Or raise walltime=."
                )
            self._count_setback(order, advice)

    async def _leave_idle(self, workers: JobWorkers) -> None:
        """To compute the lost results again would only start the same idle jobs over."""
        obstacle = self._results.parking.obstacle()
        error = JobFailedError(
            "This result was lost when the idle cluster gave up its jobs (idle_limit), since it "
            "could not be parked. Delete its future or collection, and compute it again."
        )
        with self._tasks.workload.failing_lost_results(error):
            await self._results.drainer.shut_down(workers, _why_lost(obstacle))

    def _count_setback(self, order: Drain | Evict, advice: str) -> None:
        if reason := self._tasks.set_back(order.started_at, advice):
            self._fleet.stop(reason)

    def _is_closing(self) -> bool:
        return self._fleet.summary().closing


def _why_lost(obstacle: str) -> str:
    if obstacle:
        return f"no other worker could take them, and {obstacle}. {_WHAT_TO_SET}"
    return "their job had to leave before they had moved. Raise drain_margin=."
