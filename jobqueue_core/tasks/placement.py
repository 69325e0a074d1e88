"""Sends a task with needs to a worker only once that has room for it.

Dask would send all of them to the first suitable worker, however few it can run at once. Here they
wait in `Lines`. Plain tasks are left to Dask, but are kept off workers that are needed empty.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.dask_features import Feature
from jobqueue_core.tasks.lessons import Lessons
from jobqueue_core.tasks.lines import Lines
from jobqueue_core.tasks.needs import NOTHING, Alone, Needs, at_once, fits_beside
from jobqueue_core.tasks.offers import Offers
from jobqueue_core.tasks.parents import Parents
from jobqueue_core.tasks.workload import in_slices, stimulus

PLACING = Feature(
    "tasks are not matched to pools",
    {
        "scheduler:is_rootish": "Patched: a task with learned needs is not for Dask's own queue.",
        "scheduler:decide_worker_non_rootish": "Patched, to choose a worker or none.",
        "scheduler:decide_worker_rootish_queuing_disabled": "Patched, to spare reserved workers.",
        "scheduler:check_idle_saturated": "Patched, so that those never count as idle.",
        "scheduler:idle_task_count": "The workers that Dask's queue is sent to.",
        "scheduler:bulk_schedule_unrunnable_after_adding_worker": "Patched, to send none at once.",
        "scheduler:stimulus_queue_slots_maybe_opened": "Patched, so that our lines go first.",
        "scheduler:worker_objective": "Dask's measure of how well a worker suits a task.",
        "scheduler:add_resources": "Tells the Dask scheduler of MEMORY and CORES.",
        "scheduler:handlers.set_resources": "Patched, to hear of resources that a worker adds.",
        "scheduler:worker_send": "Tells the worker of them.",
        "distributed.collections:HeapSet": "A line.",
        "distributed.stealing:WorkStealing.steal_time_ratio": "Patched, so that ours stay put.",
    },
)

# A worker is sent about this many seconds of short tasks in advance, but at most so many rounds.
_IN_ADVANCE, _MOST_ROUNDS = 0.2, 8
# They may turn out to be long, and cannot be taken back. So this many rounds must wait for each.
_ROUNDS_THAT_WAIT = 100
_LONGEST_TURN = 0.05
# Time passes without an event. So each review also looks at this many workers.
_WORKERS_PER_REVIEW = 20


class Placement(SchedulerPlugin):
    """Serves the lines whenever a worker may have room."""

    def __init__(
        self, scheduler: Scheduler, lessons: Lessons, offers: Offers, lines: Lines, parents: Parents
    ) -> None:
        self._scheduler, self._lessons, self._offers = scheduler, lessons, offers
        self._lines, self._parents = lines, parents
        self.placed: dict[WorkerState, dict[TaskState, Needs]] = {}
        self.memory_before: dict[TaskState, int] = {}
        """For each task that runs alone, what its worker held when it was sent."""
        self.kept_empty: set[WorkerState] = set()
        self.is_secured: Callable[[WorkerState], bool] = lambda ws: True
        """Whether its results would survive a task that kills it. If not, that is seen to."""
        self._worker_of: dict[TaskState, WorkerState] = {}
        self._behind_plain: set[TaskState] = set()
        """These were sent to wait for a plain task's thread, so an idle worker may steal them."""
        self._smallest_limit = math.inf
        """Of the workers of all pools, if there are several. It spares most tasks a closer look."""
        self._reserved: set[WorkerState] = set()
        self._spare: dict[str, set[WorkerState]] = {}
        self._closed: set[WorkerState] = set()
        """The reserved and the spare, which Dask must not choose."""
        self._freed: set[WorkerState] = set()
        self._ask_all = self._is_due = False
        self._turns = 0
        self._chosen: tuple[TaskState, WorkerState] | None = None
        self._sorting: asyncio.Future[None] | None = None
        lessons.listeners.append(self._needs_changed)
        offers.listeners.append(self._offer_changed)
        self._install(scheduler)

    def suits(self, ws: WorkerState, needs: Needs) -> bool:
        """Whether it could run such a task if it were empty, and had the time."""
        hosts = map(self._scheduler.coerce_hostname, needs.places)
        if needs.places and ws.address not in needs.places and ws.host not in hosts:
            return False
        return at_once(needs, self._offers.of_worker(ws)) > 0

    def has_time(self, ws: WorkerState, needs: Needs) -> bool:
        if not needs.seconds:
            return True
        job = self._offers.time_of(ws)
        return job.is_new or job.left >= needs.seconds

    def spare(self, pool: str, workers: Iterable[WorkerState]) -> None:
        """Of this pool, these workers get no more plain tasks, so that their jobs can go."""
        self._spare[pool] = set(workers)

    def review(self) -> None:
        if len(pools := self._offers.pools) > 1:
            self._smallest_limit = min(self._offers.of_pool(pool).memory for pool in pools)
        self._follow_stolen()
        reserved = set(self.kept_empty)
        for ts in self.memory_before:
            if not self._parents.waits(ts):  # Or it would wait for its children for ever.
                reserved.update(self._neighbourhood(self._worker_of[ts], self._lessons.learned(ts)))
        for line in self._lines:
            if (needs := self._lines.needs_of(line)).alone and not needs.held:
                reserved.update(self._to_empty(needs, reserved))
        self._reserve(reserved)
        running = self._scheduler.running
        if self._lines and running:
            self._turns = (self._turns + _WORKERS_PER_REVIEW) % len(running)
            in_turn = itertools.islice(itertools.cycle(running), self._turns, None)
            self._freed.update(reserved, itertools.islice(in_turn, _WORKERS_PER_REVIEW))
            self._serve()

    def keep_empty(self, ws: WorkerState) -> None:
        self.kept_empty.add(ws)
        self._reserve(self._reserved | {ws})

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if start == "no-worker":
            self._lines.discard(self._scheduler.tasks[key])
        elif start == "processing":
            ts = self._scheduler.tasks[key]
            ws = self._forget(ts) or self._scheduler.workers.get(details.get("worker", ""))
            if ws and self._lines:
                self._freed.add(ws)
        if finish == "no-worker":
            self._line_up(self._scheduler.tasks[key])
        elif finish == "erred":  # Dask may refuse a task as it is sent.
            self._forget(self._scheduler.tasks[key])

    # Choosing

    def _decide(self, dasks_choice: Callable[[TaskState], Any], ts: TaskState) -> Any:
        self._learn_from_inputs(ts)
        needs = self._lessons.needs_of(ts)
        if self._chosen and self._chosen[0] is ts:
            return self._send(ts, needs, self._chosen[1])
        if needs.is_plain:
            ws = dasks_choice(ts)
            if ws in self._closed and not self._takes_plain(ws, needs):
                others = (w for w in self._scheduler.running if self._takes_plain(w, needs))
                ws = self._best(ts, (w for w in others if self.suits(w, needs)))
            return ws
        if self._lines.has_line_for(needs):
            return None
        holders = {ws for source in ts.dependencies for ws in source.who_has or ()}
        near = (ws for ws in holders & self._scheduler.running if self._has_room(ws, ts, needs))
        ws = self._best(ts, near)
        return ws and self._send(ts, needs, ws)

    def _best(self, ts: TaskState, workers: Iterable[WorkerState]) -> WorkerState | None:
        return min(workers, key=lambda ws: self._scheduler.worker_objective(ts, ws), default=None)

    def _learn_from_inputs(self, ts: TaskState) -> None:
        """Dask would fail a task whose inputs are larger than its worker."""
        if math.isinf(self._smallest_limit) or ts.state != "waiting":
            return
        nbytes = ts.get_nbytes_deps()
        offers = self._offers.in_use() if nbytes > self._smallest_limit else []
        if too_small := [offer.memory for offer in offers if offer.memory < nbytes]:
            needs = self._lessons.needs_of(ts)
            larger = needs._replace(for_inputs=int(max(too_small)) + 1)
            if not needs.places and any(at_once(larger, offer) for offer in offers):
                self._lessons.learn(ts, larger)

    def _takes_plain(self, ws: WorkerState, needs: Needs) -> bool:
        return ws not in (self._reserved if needs.places else self._closed)

    def _has_room(self, ws: WorkerState, ts: TaskState, needs: Needs) -> bool:
        if needs.held or not self.suits(ws, needs):
            return False
        if needs.is_plain:
            is_full = len(ws.processing) - len(ws.long_running) > ws.nthreads
            return not is_full and self._takes_plain(ws, needs)
        beside, offer = self.placed.get(ws, {}), self._offers.of_worker(ws)
        if needs.alone:
            around = self._neighbourhood(ws, needs)
            is_empty = all(
                self._parents.runs_no_other(w) and self._admits_one_alone(w) for w in around
            )
            has_room = is_empty and self.has_time(ws, needs)
            return has_room and all([self.is_secured(each) for each in around])  # noqa: C419
        rounds, seconds = 1, ts.prefix.duration_average
        if seconds > 0 and needs.learned == NOTHING:  # The worker keeps to resources by itself.
            may_spare = self._lines.length_with(ts) // (_ROUNDS_THAT_WAIT * ws.nthreads)
            rounds = min(1 + int(_IN_ADVANCE / seconds), 1 + may_spare, _MOST_ROUNDS)
        # A parent waits for its children, so what was only learned of it must not keep them out.
        others = [n.declared if self._parents.is_parent(t) else n for t, n in beside.items()]
        return (
            ws not in self._reserved
            and len(beside) - len(ws.long_running & beside.keys()) < rounds * ws.nthreads
            and fits_beside(needs, others, offer, rounds)
            and self.has_time(ws, needs)
        )

    def _admits_one_alone(self, ws: WorkerState) -> bool:
        """A parent that is to run alone has no such company, unless a child needs that too."""
        alone = (ts for ts in self.placed.get(ws, ()) if ts in self.memory_before)
        if not any(map(self._parents.is_parent, alone)):
            return True
        lines = (line for line in self._lines if self._lines.needs_of(line).alone)
        return self._parents.await_any(ts for line in lines for ts in line.tasks)

    def _send(self, ts: TaskState, needs: Needs, ws: WorkerState) -> WorkerState:
        has_plain = len(ws.processing) > len(self.placed.get(ws, ()))
        is_full = len(ws.processing) - len(ws.long_running) >= ws.nthreads
        if has_plain and is_full and needs.resources and needs.learned == NOTHING:
            self._behind_plain.add(ts)
        if not needs.is_plain:
            self.placed.setdefault(ws, {})[ts], self._worker_of[ts] = needs, ws
        if needs.alone:
            self.memory_before[ts] = ws.metrics.get("memory", 0)
            self._reserve(self._reserved.union(self._neighbourhood(ws, needs)))
        return ws

    def _follow_stolen(self) -> None:
        """Dask moves them without a transition."""
        for ts in list(self._behind_plain):
            before, thief = self._worker_of[ts], ts.processing_on
            if thief and thief is not before:
                needs = self.placed[before][ts]
                self._forget(ts)
                self.placed.setdefault(thief, {})[ts], self._worker_of[ts] = needs, thief
                self._behind_plain.add(ts)
                self._freed.add(before)

    def _forget(self, ts: TaskState) -> WorkerState | None:
        self._behind_plain.discard(ts)
        if ws := self._worker_of.pop(ts, None):
            self.memory_before.pop(ts, None)
            del self.placed[ws][ts]
            if not self.placed[ws]:
                del self.placed[ws]
        return ws

    # Serving the lines

    def _line_up(self, ts: TaskState) -> None:
        if len(self._lines.add(ts).tasks) == 1:  # Behind others, it has no better chance than they.
            self._ask_all = True
            self._serve_soon()

    def _serve_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._serve)

    def _serve(self) -> None:
        """One task for each worker in turn, so that they spread."""
        scheduler, until = self._scheduler, time.monotonic() + _LONGEST_TURN
        workers = scheduler.running if self._ask_all else self._freed & scheduler.running
        self._freed, self._ask_all, self._is_due = set(), False, False
        if not (self._lines and workers):
            return
        turns, cause = deque(sorted(workers, key=self._preference)), stimulus()
        while turns and self._lines and time.monotonic() < until:
            ws = turns.popleft()
            if ts := self._next_for(ws):
                self._chosen = ts, ws
                try:
                    scheduler.transitions({ts.key: "processing"}, cause)
                finally:
                    self._chosen = None
                turns.append(ws)
        if turns and self._lines:
            self._freed.update(turns)
            self._serve_soon()

    def _preference(self, ws: WorkerState) -> tuple[float, int, int]:
        pool = self._offers.pool_of(ws)
        place = self._offers.pools.index(pool) if pool else -1
        return len(ws.processing) / ws.nthreads, place, ws.nbytes

    def _next_for(self, ws: WorkerState) -> TaskState | None:
        """Smaller tasks may pass one that has no room, unless the user has put that one first."""
        waits: dict[str, float] = {}
        for ts in sorted((line.tasks.peek() for line in self._lines), key=_priority):
            needs, rank = self._lessons.needs_of(ts), _priority(ts)[0]
            if any(waits.get(name, rank) < rank for name, _ in needs.resources):
                continue
            if self._has_room(ws, ts, needs):
                return ts
            if needs.resources and not needs.held and self.suits(ws, needs):
                waits = {name: rank for name, _ in needs.resources} | waits
        return None

    def _needs_changed(self, ts: TaskState | None) -> None:
        if ts is None:
            self._sort_again()
        elif ts.state == "no-worker":
            self._line_up(ts)

    def _offer_changed(self, ws: WorkerState, for_its_pool: bool) -> None:
        self._freed.add(ws)
        self._serve_soon()
        if for_its_pool and self._lines:
            self._sort_again()

    def _sort_again(self) -> None:
        scheduler, cause = self._scheduler, stimulus()

        def sort(ts: TaskState) -> None:
            if ts.state == "no-worker":
                self._line_up(ts)
            elif ts.state == "queued" and self._lessons.learned(ts) != NOTHING:
                scheduler.transitions({ts.key: "released"}, cause)

        if self._sorting:
            self._sorting.cancel()
        waiting = [*scheduler.unrunnable, *scheduler.queued]
        self._sorting = asyncio.ensure_future(in_slices(sort, waiting))

    # Keeping workers empty

    def _neighbourhood(self, ws: WorkerState, needs: Needs) -> Collection[WorkerState]:
        is_there = self._scheduler.workers.get(ws.address) is ws
        return self._offers.in_same_job(ws) if needs.alone is Alone.JOB and is_there else [ws]

    def _to_empty(self, needs: Needs, reserved: set[WorkerState]) -> Collection[WorkerState]:
        """One is enough. The others go on with their work, and help once they have none."""
        running = self._scheduler.running
        able = [ws for ws in running if self.suits(ws, needs) and self.has_time(ws, needs)]
        # To reserve any other would only keep a parent's children out.
        able = [w for w in able if all(map(self._admits_one_alone, self._neighbourhood(w, needs)))]
        if not able:
            return ()
        best = min(able, key=lambda w: (w not in reserved, w not in self._reserved, w.occupancy))
        return self._neighbourhood(best, needs)

    def _reserve(self, workers: set[WorkerState]) -> None:
        scheduler, self._reserved = self._scheduler, workers
        before, self._closed = self._closed, workers.union(*self._spare.values())
        for ws in (before ^ self._closed) & scheduler.running:
            scheduler.check_idle_saturated(ws)
        if opened := before - self._closed:
            self._freed |= opened
            asyncio.get_running_loop().call_soon(
                functools.partial(
                    scheduler.stimulus_queue_slots_maybe_opened, stimulus_id=stimulus()
                )
            )

    def _install(self, scheduler: Any) -> None:
        is_rootish, check = scheduler.is_rootish, scheduler.check_idle_saturated
        serve_queue = scheduler.stimulus_queue_slots_maybe_opened

        def is_for_dasks_queue(ts: TaskState) -> bool:
            self._learn_from_inputs(ts)
            return bool(is_rootish(ts)) and self._lessons.learned(ts) == NOTHING

        def check_idle_saturated(ws: WorkerState, *args: Any, **kwargs: Any) -> None:
            check(ws, *args, **kwargs)
            if ws in self._closed:
                scheduler.idle.pop(ws.address, None)
                scheduler.idle_task_count.discard(ws)

        def worker_joined(ws: WorkerState) -> dict[Key, str]:
            self._freed.add(ws)
            return {}

        def slots_opened(*, stimulus_id: str) -> None:
            if self._freed:
                self._serve()
            serve_queue(stimulus_id=stimulus_id)

        for name in ("decide_worker_non_rootish", "decide_worker_rootish_queuing_disabled"):
            setattr(scheduler, name, functools.partial(self._decide, getattr(scheduler, name)))
        scheduler.is_rootish = is_for_dasks_queue
        scheduler.check_idle_saturated = check_idle_saturated
        scheduler.bulk_schedule_unrunnable_after_adding_worker = worker_joined
        scheduler.stimulus_queue_slots_maybe_opened = slots_opened
        if stealing := scheduler.extensions.get("stealing"):
            ratio = stealing.steal_time_ratio
            stealing.steal_time_ratio = lambda ts: (
                (None, None)
                if ts in self._worker_of and ts not in self._behind_plain
                else ratio(ts)
            )
        scheduler.add_plugin(self, name="jobqueue-placement")


def _priority(ts: TaskState) -> tuple[float, ...]:
    return ts.priority or (0,)
