"""Sees the workers of one pool's jobs out of the cluster, and counts what that has cost."""

from __future__ import annotations

import asyncio
import functools
import logging

from jobqueue_core.cluster.context import ClusterContext
from jobqueue_core.cluster.workers import PoolWorkers
from jobqueue_core.errors import JobFailedError
from jobqueue_core.fleet import Cause, Drain, Evict, Fleet
from jobqueue_core.host.clock import now
from jobqueue_core.results.drainer import JobWorkers

# Seconds between two rounds of saving results, while the tasks of a threatened job still run.
_BETWEEN_SAVES = 1
_WHAT_TO_SET = "Raise park_limit=, with a park_directory= that has the room."


class Departures:
    """Carries out `Drain` and `Evict`."""

    def __init__(self, fleet: Fleet, workers: PoolWorkers, context: ClusterContext) -> None:
        self._fleet, self._workers, self._context = fleet, workers, context
        self._orders: dict[str, Drain] = {}

    def take(self, order: Drain) -> bool:
        """Note the terms of a drain, and say whether it has yet to be started."""
        is_new = order.key not in self._orders
        self._orders[order.key] = order
        return is_new

    async def drain(self, key: str) -> None:
        workers = functools.partial(self._workers.of_job, key)
        context = self._context
        arrivals = context.workload.arrivals
        try:
            await self._save_work(key, workers)
        finally:  # The job must leave even if that fails.
            order = self._orders.pop(key)
            if self._is_closing():
                await context.drainer.shut_down(workers, why_lost="")
            elif order.cause is Cause.IDLE and arrivals == context.workload.arrivals:
                await self._leave_idle(workers)
            else:
                await self._leave(order, workers)

    async def evict(self, order: Evict) -> None:
        context = self._context
        context.blame.settle(order.key, excused=order.cause is Cause.INTERRUPTION)
        await context.drainer.evict(functools.partial(self._workers.of_job, order.key))
        if order.cause is Cause.WALLTIME and context.workload.busy():
            self._count_setback(order, "Raise walltime=, or let jobs be drained before it.")

    async def _save_work(self, key: str, workers: JobWorkers) -> None:
        context = self._context

        def tasks_may_run() -> bool:
            return context.jobs_are_wanted() and now() < self._orders[key].finish_by

        def seconds_left() -> float:
            return 0 if self._is_closing() else self._orders[key].leave_by - now()

        def a_worker_may_come() -> bool:
            return context.jobs_are_wanted() and self._orders[key].cause is not Cause.IDLE

        finishing = asyncio.ensure_future(context.drainer.finish_tasks(workers, tasks_may_run))
        has_saved = False
        try:
            while not (await asyncio.wait([finishing], timeout=_BETWEEN_SAVES))[0]:
                # A task may use up its time, and leave little for what was finished before it.
                if self._orders[key].urgent or not has_saved:
                    await context.drainer.save_results(workers, seconds_left, lambda: False)
                    has_saved = True
            finishing.result()
        finally:
            finishing.cancel()
        if any(ws.actors for ws in workers()) and context.jobs_are_wanted():
            message = "A job that must leave holds Dask actors, which cannot move and are lost."
            context.log(logging.WARNING, message)
        await context.drainer.save_results(workers, seconds_left, a_worker_may_come)

    async def _leave(self, order: Drain, workers: JobWorkers) -> None:
        context = self._context
        at_walltime = order.cause is Cause.WALLTIME and context.jobs_are_wanted()
        set_back = at_walltime and context.drainer.would_lose_work(workers)
        if at_walltime and (reason := context.retries.count(workers())):
            self._fleet.stop(reason)
        obstacle = context.parking.obstacle()
        await context.drainer.shut_down(workers, _why_lost(obstacle))
        if set_back:
            advice = "Raise walltime=."
            if obstacle:
                advice = (
                    f"Each lost its results, since {obstacle}. {_WHAT_TO_SET} Or raise walltime=."
                )
            self._count_setback(order, advice)

    async def _leave_idle(self, workers: JobWorkers) -> None:
        """To compute the lost results again would only start the same idle jobs over."""
        context = self._context
        obstacle = context.parking.obstacle()
        error = JobFailedError(
            "This result was lost when the idle cluster gave up its jobs (idle_limit), since it "
            "could not be parked. Delete its future or collection, and compute it again."
        )
        with context.workload.failing_lost_results(error):
            await context.drainer.shut_down(workers, _why_lost(obstacle))

    def _count_setback(self, order: Drain | Evict, advice: str) -> None:
        if reason := self._context.progress.set_back(order.started_at, now(), advice):
            self._fleet.stop(reason)

    def _is_closing(self) -> bool:
        return self._fleet.summary().closing


def _why_lost(obstacle: str) -> str:
    if obstacle:
        return f"no other worker could take them, and {obstacle}. {_WHAT_TO_SET}"
    return "their job had to leave before they had moved. Raise drain_margin=."
