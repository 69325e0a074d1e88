"""Decides what a worker's death means for the tasks that it ran.

Dask counts each unexpected loss of a worker against all of its tasks, and sends them on at once. So
one task can take many workers and neighbours with it. Here Dask's count is kept at zero. The tasks
that were running are held until the cause is known, which takes a nanny's restart or a poll.
"""

from __future__ import annotations

import asyncio
import heapq
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.batch.explain import Evidence
from jobqueue_core.dask_features import Feature
from jobqueue_core.fleet import Cause, JobTime, key_in
from jobqueue_core.on_nodes import differences_in
from jobqueue_core.tasks.deaths import Death, death_of, is_restarted_by_user
from jobqueue_core.tasks.ladder import Run, after_crash, after_memory
from jobqueue_core.tasks.lessons import Lessons
from jobqueue_core.tasks.moves import Moves
from jobqueue_core.tasks.needs import Alone, Offer
from jobqueue_core.tasks.offers import Offers
from jobqueue_core.tasks.parents import Parents
from jobqueue_core.tasks.placement import Placement
from jobqueue_core.tasks.walltimes import Walltimes

BLAMING = Feature(
    "tasks are blamed for workers that were pre-empted, or that their neighbours killed",
    {
        "scheduler:remove_worker": "Patched, to hold the tasks that were running.",
        "scheduler:handlers.unregister": "The same, as a nanny calls it.",
        "scheduler:stimulus_task_erred": "Patched: under ulimit, a task raises MemoryError.",
        "scheduler:allowed_failures": "The limit for deaths of no known cause.",
        "distributed.scheduler:TaskState.suspicious": "Dask's own count.",
        "distributed.scheduler:WorkerState.executing": "The tasks that have started.",
        "scheduler:get_events": "Tells which workers their nannies killed for their memory.",
    },
)

# Seconds after which a loss that nothing has explained counts as a crash.
_SETTLED_AFTER = 90
_ENDS_REMEMBERED = 1000
# Of its limit. A worker that held more before its task began may have died of that.
_FULL = 0.4
_MEMORY_ERROR = re.compile(r"(Arrow|_Array)?MemoryError\b")


@dataclass
class _Loss:
    """One worker that ended unexpectedly."""

    at: float
    worker: WorkerState
    offer: Offer
    job: JobTime
    tasks: list[TaskState]
    suspects: list[TaskState]
    may_be_innocent: bool
    """Something other than the suspects may have filled the worker."""


def likely_running(ws: WorkerState, more: int = 0) -> list[TaskState]:
    """Those of its last heartbeat, and the next in its order, with ``more`` to be safe."""
    started = (ws.executing.keys() | ws.long_running) & ws.processing
    free = max(0, ws.nthreads - len(started - ws.long_running)) + more
    return [*started, *heapq.nsmallest(free, ws.processing - started, lambda t: t.priority or ())]


class Blame(SchedulerPlugin):
    """Follows the losses of workers in the jobs of all pools."""

    def __init__(
        self,
        scheduler: Scheduler,
        lessons: Lessons,
        offers: Offers,
        placement: Placement,
        parents: Parents,
        moves: Moves,
        walltimes: Walltimes,
        evidence_of: Callable[[str], Awaitable[Evidence]],
    ) -> None:
        """``evidence_of`` reads the logs of the job with a key."""
        self._scheduler, self._lessons, self._offers = scheduler, lessons, offers
        self._placement, self._parents, self._moves = placement, parents, moves
        self._walltimes, self._evidence_of = walltimes, evidence_of
        self._unsettled: dict[str, list[_Loss]] = {}
        self._ended: deque[str] = deque(maxlen=_ENDS_REMEMBERED)
        self._examining: set[asyncio.Future[None]] = set()
        self.in_doubt: set[str] = set()
        """The addresses of dead workers whose cause is not yet known."""
        self.listeners: list[Callable[[WorkerState, Death], None]] = []
        self._install(scheduler)

    def job_ended(self, key: str, cause: Cause) -> None:
        self._ended.append(key)
        self._settle(key, cause)

    def _settle(self, key: str, cause: Cause, restarted: WorkerState | None = None) -> None:
        """This job has ended, or has shown by a new worker that it goes on."""
        if losses := self._unsettled.pop(key, None):
            if restarted and any(loss.suspects for loss in losses):
                self._placement.keep_empty(restarted)  # For those that must run alone.
            examining = asyncio.ensure_future(self._examine(key, losses, cause, restarted))
            self._examining.add(examining)
            examining.add_done_callback(self._examining.discard)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        ws = scheduler.workers[worker]
        losses = self._unsettled.get(key := key_in(str(ws.name)), ())
        if any(loss.worker.name == ws.name for loss in losses):
            self._settle(key, Cause.FAULT, restarted=ws)

    def review(self) -> None:
        for key, losses in list(self._unsettled.items()):
            if key in self._ended:  # Its nanny restarted a worker too late, and no more news comes.
                self._settle(key, Cause.INTERRUPTION)
            elif time.monotonic() - losses[-1].at >= _SETTLED_AFTER:
                self._settle(key, Cause.FAULT)

    def _install(self, scheduler: Any) -> None:
        remove, task_erred = scheduler.remove_worker, scheduler.stimulus_task_erred

        async def remove_worker(address: str, **details: Any) -> Any:
            if ws := scheduler.workers.get(address):
                self._parents.keep_children(ws.processing)
                if not details.get("expected") and self._offers.pool_of(ws):
                    self._note_loss(ws)
            return await remove(address, **details)

        def stimulus_task_erred(**news: Any) -> Any:
            ts = scheduler.tasks.get(news["key"])
            is_current = ts and ts.state == "processing" and ts.run_id == news["run_id"]
            # A parent raises its child's error again.
            is_its_own = is_current and not self._parents.has_failed_child(ts)
            if is_its_own and _MEMORY_ERROR.match(news.get("exception_text") or ""):
                ts.retries += self._goes_on_after_memory_error(ts)
            return task_erred(**news)

        scheduler.remove_worker = scheduler.handlers["unregister"] = remove_worker
        scheduler.stimulus_task_erred = stimulus_task_erred
        scheduler.add_plugin(self, name="jobqueue-blame")

    def _note_loss(self, ws: WorkerState) -> None:
        # A task that takes the GIL as it starts keeps back the news that the one before has ended.
        running = likely_running(ws, more=1)
        suspects = [ts for ts in running if not self._parents.waits(ts)] or running
        offer, before = self._offers.of_worker(ws), self._placement.memory_before
        may_be_innocent = any(before.get(ts, 0) > _FULL * offer.memory for ts in suspects)
        may_be_innocent |= len(suspects) < len(running)  # A parent may hold much while it waits.
        job, tasks = self._offers.time_of(ws), list(ws.processing)
        loss = _Loss(time.monotonic(), ws, offer, job, tasks, suspects, may_be_innocent)
        self._unsettled.setdefault(key_in(str(ws.name)), []).append(loss)
        self.in_doubt.add(ws.address)
        for ts in tasks:
            ts.suspicious = -1  # Dask is about to add one.
        for ts in suspects:
            self._lessons.learn(ts, self._lessons.learned(ts)._replace(held=True))

    async def _examine(
        self, key: str, losses: Sequence[_Loss], cause: Cause, restarted: WorkerState | None
    ) -> None:
        evidence = Evidence()
        try:
            evidence = await self._evidence_of(key)
        finally:  # No task may stay held.
            self._placement.kept_empty.discard(restarted)
            with_tasks = sum(bool(loss.suspects) for loss in losses)
            for loss in losses:
                death = death_of(self._scheduler, loss.worker, evidence)
                death = death._replace(with_its_job=death.with_its_job and not restarted)
                self.in_doubt.discard(loss.worker.address)
                for listener in self.listeners:
                    listener(loss.worker, death)
                company = Alone.WORKER if len(loss.suspects) > 1 else Alone.NO
                if death.with_its_job and with_tasks > 1:
                    company = Alone.JOB
                self._judge(loss, death, cause, company, evidence)

    def _judge(
        self, loss: _Loss, death: Death, cause: Cause, company: Alone, evidence: Evidence
    ) -> None:
        for ts in filter(_is_to_run, loss.suspects):
            self._lessons.learn(ts, self._lessons.learned(ts)._replace(held=False))
        for ts in (ts for ts in loss.suspects if not _is_to_run(ts)):
            self._lessons.forget(ts)
        if death.of_memory:  # Whatever the cause seemed: some batch schedulers cancel such a job.
            self._after_memory(loss, death, company)
        elif cause is Cause.WALLTIME:
            self._walltimes.cut_short(loss.worker, loss.suspects, loss.offer, loss.job)
        elif cause is Cause.FAULT and not is_restarted_by_user(self._scheduler, loss.worker):
            self._after_crash(loss, death, company, evidence)

    def _after_memory(self, loss: _Loss, death: Death, company: Alone) -> None:
        ws, moves, allowed = loss.worker, self._moves, self._scheduler.allowed_failures
        suspects = list(filter(_is_to_run, loss.suspects))
        if company is Alone.WORKER:
            self._lessons.crowded(suspects, min(len(suspects), ws.nthreads), loss.offer.memory)
        all_go_on = True
        for ts in suspects:
            run = self._run_of(ts, loss, company, is_certain=death.is_certain)
            needs = moves.next_step(ts, after_memory, run)
            if needs is None:
                all_go_on = False
                advice = moves.advice(ts, "memory", loss.offer)
                moves.fail(ts, death.error(ts.key, ws, allowed, advice))
            elif not moves.go_on(ts, needs, "memory", loss.offer):
                limit = format_bytes(ws.memory_limit or 0)
                words = (
                    f"A worker ran out of its {limit} of memory while it ran {ts.prefix.name!r}."
                )
                moves.say_once(ts, "alone", f"{words} Its tasks run again, each by itself.")
        if suspects and all_go_on and (pool := self._offers.pool_of(ws)):
            pool.fleet.excuse_crash(key_in(str(ws.name)))

    def _after_crash(self, loss: _Loss, death: Death, company: Alone, evidence: Evidence) -> None:
        suspects, allowed = loss.suspects, self._scheduler.allowed_failures
        if evidence.unloadable:  # Any task that it was sent may be the one, without having started.
            suspects, company = loss.tasks, Alone.NO
        for ts in filter(_is_to_run, suspects):
            needs = after_crash(
                self._lessons.needs_of(ts), self._run_of(ts, loss, company), allowed
            )
            if needs is None:
                self._moves.fail(ts, death.error(ts.key, loss.worker, allowed))
            elif not evidence.unloadable:
                self._lessons.learn(ts, needs)
            elif differences_in(loss.worker.versions):  # Each try costs a job, so one more only.
                self._lessons.history(ts).deaths = max(self._lessons.history(ts).deaths, allowed)

    def _run_of(
        self, ts: TaskState, loss: _Loss, company: Alone, *, is_certain: bool = True
    ) -> Run:
        history = self._lessons.history(ts)
        history.deaths += 1
        return Run(
            offer=loss.offer,
            company=company,
            deaths=history.deaths,
            is_doubtful=loss.may_be_innocent or not is_certain,
        )

    def _goes_on_after_memory_error(self, ts: TaskState) -> bool:
        """If not, it fails with its own error."""
        ws = ts.processing_on
        assert ws
        history, offer = self._lessons.history(ts), self._offers.of_worker(ws)
        history.deaths += 1
        has_company = len(ws.processing) > 1 and ws.nthreads > 1
        company = Alone.WORKER if has_company else Alone.NO
        run = Run(offer=offer, company=company, deaths=history.deaths)
        needs = self._moves.next_step(ts, after_memory, run)
        if needs is None or not (has_company or needs.memory > offer.memory):
            self._moves.advice(ts, "memory", offer)
            return False
        self._moves.go_on(ts, needs, "memory", offer)
        return True


def _is_to_run(ts: TaskState) -> bool:
    """Meanwhile, the user may have let go of it."""
    return ts.state in ("waiting", "no-worker", "queued")
