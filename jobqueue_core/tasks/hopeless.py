"""Tasks that nothing can run: each is named, and fails if no order of the user's could help."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Collection, Hashable, Sequence

from dask.utils import format_bytes
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.errors import ConfigError, abbreviated, suggest
from jobqueue_core.host.clock import now
from jobqueue_core.tasks.lines import Line, Lines
from jobqueue_core.tasks.needs import NOTHING, Needs, at_once
from jobqueue_core.tasks.offers import Offers, Pool
from jobqueue_core.tasks.parents import Parents
from jobqueue_core.tasks.placement import Placement
from jobqueue_core.tasks.workload import Workload, in_slices

# Seconds in which a program that submits first has also scaled, or started workers of its own.
_PATIENCE = 15
_BETWEEN_LOOKS = 0.5
_LINES_NAMED_AT_ONCE = 3


class Hopeless:
    """Looks at the first task of each line, and at Dask's own queue."""

    def __init__(
        self,
        scheduler: Scheduler,
        workload: Workload,
        lines: Lines,
        placement: Placement,
        parents: Parents,
        offers: Offers,
        warn: Callable[[str], None],
    ) -> None:
        self._scheduler, self._workload, self._lines = scheduler, workload, lines
        self._placement, self._parents, self._offers, self._warn = placement, parents, offers, warn
        self._looked_at = -math.inf
        self._told: set[Hashable] = set()
        self._errors_of_pools: set[Exception] = set()
        self._failing: asyncio.Future[None] | None = None

    def review(self) -> None:
        if now() - self._looked_at < _BETWEEN_LOOKS or (self._failing and not self._failing.done()):
            return
        self._looked_at, given_up = now(), self._workload.given_up
        given_up.review()
        doomed: dict[TaskState, Exception] = {}
        self._errors_of_pools.clear()
        news: list[str] = []
        if self._scheduler.queued and (error := self._why_stopped(NOTHING)):
            doomed |= dict.fromkeys(self._scheduler.queued, error)
        for line in self._lines:
            if error := self._look_at(line, news):
                doomed |= dict.fromkeys(line.tasks, error)
        self._told &= {each for line in self._lines for each in (line.key, ("doubt", line.key))}
        for message in news[:_LINES_NAMED_AT_ONCE]:
            self._warn(message)

        of_pools = self._errors_of_pools.copy()

        def fail(ts: TaskState) -> None:
            if ts.state in ("no-worker", "queued"):
                if doomed[ts] in of_pools:
                    given_up.add(ts, doomed[ts])
                self._workload.fail(ts, doomed[ts])

        if doomed:
            given_up.keep_inputs(ts for ts, error in doomed.items() if error in of_pools)
            self._failing = asyncio.ensure_future(in_slices(fail, doomed))

    def _look_at(self, line: Line, news: list[str]) -> Exception | None:
        """The error that its tasks are to fail with."""
        needs, suits = self._lines.needs_of(line), self._placement.suits
        line.has_workers = any(suits(ws, needs) for ws in self._scheduler.running)
        if not (line.has_workers or needs.held) and (error := self._why_stopped(needs)):
            return error
        able = [] if needs.places else self._pools_for(needs)
        has_hope = line.has_workers or needs.held or needs == NOTHING
        if (
            has_hope
            or any(pool.can_be_asked for pool in able)
            or any(suits(ws, needs) for ws in self._scheduler.workers.values())
        ):
            line.stuck_since = None
            self._name_if_in_doubt(line, needs, able, news)
            return None
        line.stuck_since = line.stuck_since or now()
        if now() - line.stuck_since < _PATIENCE:
            return None
        message = self._explain(line, needs, able)
        if line.key not in self._told:
            self._told.add(line.key)
            news.append(message)
        return None if able or self._a_worker_may_come(needs) else ConfigError(message)

    def _name_if_in_doubt(
        self, line: Line, needs: Needs, able: Sequence[Pool], news: list[str]
    ) -> None:
        doubt = self._doubt(line, needs, able) if needs.resources or needs.memory else ""
        line.in_doubt_since = (line.in_doubt_since or now()) if doubt else None
        is_due = line.in_doubt_since and now() - line.in_doubt_since >= _PATIENCE
        if is_due and ("doubt", line.key) not in self._told:
            self._told.add(("doubt", line.key))
            ts = line.tasks.peek()
            news.append(f"Task {abbreviated(ts.key)} waits. It {_asks_for(ts, needs)}. {doubt}")

    def _doubt(self, line: Line, needs: Needs, able: Sequence[Pool]) -> str:
        """Why it may wait for ever, although it might yet run."""
        running, offers = self._scheduler.running, self._offers
        if line.has_workers:
            suitable = (ws for ws in running if self._placement.suits(ws, needs))
            if all(ws.processing and self._parents.runs_no_other(ws) for ws in suitable):
                return "Tasks that have started tasks hold all of that, even while they wait."
            return ""
        if needs.held or not able:
            return ""
        names = {name for name, _ in needs.resources}
        if not any(names <= offers.of_pool(pool).resources.keys() for pool in able):
            return "No pool is known to have that. A job will show whether its script gives it."
        if set(able) <= {offers.pool_of(ws) for ws in running}:
            return (
                f"An earlier node of pool {able[0].name!r} had that, but its present ones do not."
            )
        return ""

    def _pools_for(self, needs: Needs) -> list[Pool]:
        return [pool for pool in self._offers.pools if at_once(needs, self._offers.of_pool(pool))]

    def _why_stopped(self, needs: Needs) -> Exception | None:
        """If only pools that have stopped could run such a task."""
        able = self._pools_for(needs)
        error = next((pool.error for pool in able if pool.error), None)
        if not error or any(pool.can_be_asked for pool in able):
            return None
        self._errors_of_pools.add(error)
        return None if any(self._placement.suits(ws, needs) for ws in self._others()) else error

    def _others(self) -> Collection[WorkerState]:
        """The workers that somebody else has started."""
        return [ws for ws in self._scheduler.workers.values() if not self._offers.pool_of(ws)]

    def _a_worker_may_come(self, needs: Needs) -> bool:
        are_coming = needs.places and any(pool.fleet.waiting() for pool in self._offers.pools)
        return bool(are_coming or self._others())

    def _explain(self, line: Line, needs: Needs, able: Sequence[Pool]) -> str:
        ts, pools = line.tasks.peek(), self._offers.pools
        more = f", like {len(line.tasks) - 1} more," if len(line.tasks) > 1 else ""
        offers = [self._offers.of_pool(pool) for pool in pools]
        have = "; ".join(f"{offer.pool!r} has {offer}" for offer in offers)
        have = f"For each worker, pool {have}."
        start = f"Task {abbreviated(ts.key)}{more} cannot run. It {_asks_for(ts, needs)}"
        if needs.places:
            for_pool = " To choose a pool, give it a resource, and ask for that with resources=."
            return f"{start}, and no such worker or host is there.{for_pool} {have}"
        if able:
            pool = f"pool={able[0].name!r}, " if len(pools) > 1 else ""
            advice = f"It waits until you call cluster.adapt({pool}maximum_jobs=...) or scale()."
            return f"{start}. Pool {able[0].name!r} could run it, but gets no jobs. {advice} {have}"
        known = {name for offer in offers for name in offer.resources}
        advice = " Ask for less, or add a pool whose workers have that much."
        for name, amount in needs.resources:
            if math.isinf(amount):
                advice = f" Give {name} as a number, and MEMORY in bytes."
            elif name not in known:
                nearest = suggest(name, known)
                advice = nearest or f" Give a pool resources={{{name!r}: {amount:g}}}."
                advice = advice if name != "GPU" else " Give a pool gpus=."
        return f"{start}. {have}{advice}"


def _asks_for(ts: TaskState, needs: Needs) -> str:
    parts = []
    if ts.resource_restrictions:
        parts.append(f"asks for resources={abbreviated(ts.resource_restrictions)}")
    if needs.places:
        parts.append(f"asks for workers={abbreviated(sorted(needs.places))}")
    if needs.memory:
        parts.append(f"was seen to need more than {format_bytes(needs.memory)} of memory")
    if needs.for_inputs:
        parts.append(f"has inputs of more than {format_bytes(needs.for_inputs)}")
    if needs.walltime:
        parts.append(f"was seen to need a walltime of more than {needs.walltime:g} s")
    return ", and ".join(parts) or "must run alone"
