"""The one task that tells the fleet what happens and carries out what it decides."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from distributed import Scheduler

from jobqueue_core.batch.desk import Desk
from jobqueue_core.cluster.crew import Crew
from jobqueue_core.cluster.explain import with_log
from jobqueue_core.cluster.lane import Lane
from jobqueue_core.cluster.overruns import Overruns
from jobqueue_core.cluster.recall import Recall
from jobqueue_core.errors import JobqueueError
from jobqueue_core.fleet import actions
from jobqueue_core.fleet.fleet import Fleet
from jobqueue_core.fleet.roster import Job

_TICK = 0.25
_SLOWEST_LOOK_AT_MARKS = 2
_REPORTS_AT_ONCE = 3
_CANCEL_AT_CLOSE = 10
_PAUSES_BEFORE_CONFIRMING = (0, 0.25, 0.5, 1, 2, 4, 8)

_EPOCH = time.time() - time.monotonic()


def now() -> float:
    """Like ``time.time()``, but it never jumps."""
    return _EPOCH + time.monotonic()


@dataclass(frozen=True)
class Surroundings:
    """What a pool's driver needs of the cluster as a whole."""

    log: Callable[[int, str], None]
    recall: Recall
    overruns: Overruns
    somebody_waits: Callable[[], bool]
    results_have_a_future: Callable[[], bool]
    stepped: Callable[[], None]
    scheduler_closed: Callable[[], object]


class Driver:
    def __init__(
        self,
        fleet: Fleet,
        desk: Desk,
        scheduler: Scheduler,
        files: Lane,
        around: Surroundings,
    ) -> None:
        warn = functools.partial(around.log, logging.WARNING)
        cluster_id = desk.blueprint.cluster_id
        self.crew = Crew(scheduler, around.recall, cluster_id, self._workers_changed, warn)
        self._fleet, self._desk, self._around, self._log = fleet, desk, around, around.log
        self._commands, self._files = Lane("jobqueue commands"), files
        self._trouble: actions.Trouble | None = None
        self._explained = ""
        self._woken = asyncio.Event()
        self._stepped = asyncio.Event()
        self._news_at = self._demand_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._decide_forever())
        self._spawn(self._read_marks_forever())

    def wake(self) -> None:
        self._news_at = now()
        self._woken.set()

    @property
    def error(self) -> JobqueueError | None:
        """The fleet's trouble, once its log has been read."""
        trouble = self._fleet.health.trouble
        return trouble.error(self._explained) if trouble and trouble == self._trouble else None

    async def close(self) -> bool:
        """End every job, in bounded time. Returns whether none is left."""
        fleet, start = self._fleet, now()
        lately = [job for job in fleet.roster.history if start - job.since < _CANCEL_AT_CLOSE]
        jobs = [*fleet.roster.jobs.values(), *lately]
        fleet.close(start)
        self.wake()
        with contextlib.suppress(asyncio.TimeoutError):
            limit = fleet.policy.close_timeout + _CANCEL_AT_CLOSE
            await asyncio.wait_for(self._settle(), limit)
        if fleet.empty and fleet.policy.can_poll and jobs:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._confirm_gone(jobs), 2 * _CANCEL_AT_CLOSE)
        return fleet.empty

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._commands.close()

    async def _settle(self) -> None:
        while True:
            self._stepped.clear()
            await self._stepped.wait()
            if self._fleet.settled:
                return await self._files.run(lambda: None)  # Lets the ledger catch up.

    async def _confirm_gone(self, jobs: list[Job]) -> None:
        """Jobs linger in the queue while they end, and a cancel can fail without a word."""
        for pause in _PAUSES_BEFORE_CONFIRMING:
            await asyncio.sleep(pause)
            asked = list(dict.fromkeys(job.submission.array_id or job.id for job in jobs))
            answer = await self._commands.run(self._desk.commands.poll, asked)
            if isinstance(answer, actions.Rejected):
                return
            jobs = [job for job in jobs if job.id in answer and not answer[job.id].state.ended]
            if not jobs:
                return
        ids = tuple(job.id for job in jobs)
        self._log(logging.WARNING, f"The scheduler still lists {' '.join(ids)}; cancelling again.")
        await self._commands.run(self._desk.commands.cancel, actions.Cancel(ids))

    async def _decide_forever(self) -> None:
        while True:
            self._woken.clear()
            await self._guarded(self._step())
            self._stepped.set()
            timer = asyncio.get_running_loop().call_later(_TICK, self._woken.set)
            await self._woken.wait()
            timer.cancel()
            await asyncio.sleep(0)

    async def _step(self) -> None:
        fleet, crew = self._fleet, self.crew
        if not crew.open:  # Shut down by a client, or by its idle timeout.
            fleet.close(now())
            self._around.scheduler_closed()
        if now() - self._demand_at >= _TICK / 2:
            self._demand_at = now()
            busy = crew.busy() or self._around.somebody_waits()
            fleet.demand(now(), busy=busy, longest_task=crew.longest_task())
        decided = fleet.decide(now())
        reports = [action for action in decided if isinstance(action, actions.Report)]
        if reports or fleet.health.trouble != self._trouble:
            self._spawn(self._report(reports))
        if ended := [action for action in decided if isinstance(action, actions.Forget)]:
            self._files.run(self._desk.forget, ended)
        for action in decided:
            self._carry_out(action)
        self._around.stepped()

    def _carry_out(self, action: actions.Action) -> None:
        match action:
            case actions.Drain():
                self._spawn(self._drain(action))
            case actions.Dismiss(key):
                self._spawn(self.crew.dismiss(key))
            case actions.Revoke(tag):
                self._files.run(self._desk.blueprint.folder.revoke, tag)
            case actions.Submit() | actions.Search() | actions.Poll() | actions.Cancel():
                self._spawn(self._ask(action))

    async def _ask(self, request: actions.Request) -> None:
        fleet, desk, run = self._fleet, self._desk, self._commands.run
        match request:
            case actions.Submit(tag, size):
                fleet.submitted(await run(desk.submit, tag, size), now())
                self._news_at = now()
            case actions.Search(tag, size):
                fleet.searched(tag, await run(desk.search, tag, size), now())
            case actions.Poll(job_ids):
                statuses = await run(desk.commands.poll, job_ids)
                await self._read_marks()  # A job that has gone may have said why.
                fleet.polled(statuses, now())
            case actions.Cancel():
                fleet.cancelled(await run(desk.commands.cancel, request), now())
        self._woken.set()

    async def _drain(self, order: actions.Drain) -> None:
        worth_it = self._around.results_have_a_future
        await self.crew.drain(
            order.key,
            may_finish=lambda: worth_it() and now() < order.finish_by,
            may_stay=lambda: worth_it() and now() < order.leave_by,
        )
        if order.at_walltime and worth_it():
            trouble = self._around.overruns.at_walltime(self.crew.workers(order.key))
            if trouble:
                self._fleet.health.give_up(trouble)
        await self.crew.dismiss(order.key)
        self._fleet.drained(order.key, now())
        self.wake()

    async def _report(self, reports: list[actions.Report]) -> None:
        reports.sort(key=lambda report: -report.level)
        for report in reports[:_REPORTS_AT_ONCE]:
            self._log(report.level, await self._explain(report.message, report.log_of))
        if rest := reports[_REPORTS_AT_ONCE:]:
            self._log(rest[0].level, f"There is news of {len(rest)} more jobs: see cluster.jobs.")
        trouble = self._fleet.health.trouble
        if trouble and trouble != self._trouble:
            self._explained = await self._explain(trouble.message, trouble.log_of)
        self._trouble = trouble

    async def _explain(self, message: str, key: str | None) -> str:
        if key is None:
            return message
        return await self._files.run(with_log, message, self._desk.blueprint, key)

    async def _read_marks_forever(self) -> None:
        looked_at = 0.0
        while True:
            await asyncio.sleep(0.05 if now() - self._news_at < _SLOWEST_LOOK_AT_MARKS else _TICK)
            # Listing a folder is not free on a parallel file system: look less as things settle.
            pause = min((now() - self._news_at) / 10, _SLOWEST_LOOK_AT_MARKS)
            pause = max(pause, self._desk.blueprint.folder.least_pause)
            if self._fleet.roster.jobs and now() - looked_at >= pause:
                await self._guarded(self._read_marks())
                looked_at = now()

    async def _read_marks(self) -> None:
        for mark in await self._files.run(self._desk.blueprint.folder.take_marks):
            if mark.kind == "start":
                self._fleet.started(mark.key, mark.number, now())
            else:
                self._fleet.exited(mark.key, mark.number, mark.signal, now())
            self.wake()

    def _workers_changed(self, key: str, workers: tuple[str, ...], retired: bool) -> None:
        self._fleet.staffed(key, workers, now(), retired=retired)
        self.wake()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._break_down(error)

    async def _guarded(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except Exception as error:
            self._break_down(error)

    def _break_down(self, error: BaseException) -> None:
        """A fault of our own must not become a silent wait."""
        if not self._fleet.health.gave_up:
            logging.getLogger("jobqueue").error("Internal error", exc_info=error)
        message = f"jobqueue met an internal error: {error!r}"
        self._fleet.health.give_up(actions.Trouble(JobqueueError, message))
