"""The one task that tells a fleet what happens and carries out what it decides."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from jobqueue_core.batch.client import internal_error
from jobqueue_core.batch.explain import Evidence
from jobqueue_core.cluster.context import ClusterContext
from jobqueue_core.cluster.messages import JobMessages
from jobqueue_core.cluster.relocation import Relocation
from jobqueue_core.cluster.silence import SilenceWatch
from jobqueue_core.cluster.workers import PoolWorkers
from jobqueue_core.errors import JobqueueError
from jobqueue_core.fleet import (
    Accepted,
    Action,
    AskHistory,
    Cancel,
    Confirm,
    Dismiss,
    Drain,
    Evict,
    Fleet,
    Forget,
    Poll,
    Rejected,
    Report,
    Request,
    Revoke,
    Search,
    StopReason,
    Submit,
)
from jobqueue_core.host.clock import now
from jobqueue_core.host.executor import SerialExecutor
from jobqueue_core.model import Failure
from jobqueue_core.recovery.recorded import RecordedClient
from jobqueue_core.results import Departures

_Answer = TypeVar("_Answer")

# Seconds between two steps while there is no news.
_TICK = 0.25
# Listing a folder is not free on a parallel file system. So the pause between two looks at the
# status files is this fraction of the time since the last news, within these seconds.
_LOOK_FRACTION, _FASTEST_LOOK, _SLOWEST_LOOK = 0.1, 0.05, 2
# Seconds that a close may take beyond close_timeout: to cancel, and to see that it worked.
_TO_CANCEL_AND_CONFIRM = 25
# Seconds that other commands wait for a file system, and after which it is said to hang.
_SLOW_FILES, _HANGING_FILES = 2, 20
_BETWEEN_LOOKS_FOR_SILENCE = 5
# Seconds without a step, as while the user's code holds the GIL, after which new workers give up.
_STALL = 20


class Driver:
    """Connects one pool's fleet to the batch scheduler, the status files and the Dask scheduler."""

    def __init__(
        self, fleet: Fleet, client: RecordedClient, files: SerialExecutor, context: ClusterContext
    ) -> None:
        self._fleet, self._client, self._context = fleet, client, context
        self._template = template = client.template
        self._commands, self._files = SerialExecutor("jobqueue commands"), files
        self._messages = JobMessages(template, files, context.log)
        self._relocation = Relocation(fleet, client, files, context.log)
        warn = functools.partial(context.log, logging.WARNING)
        self.workers = PoolWorkers(
            context.scheduler,
            template.pool_id,
            self._workers_changed,
            warn,
            have_dashboards=template.settings.worker.has_flag("--dashboard-address"),
        )
        self.tasks, self.workload = context.tasks, context.tasks.workload
        self._departures = Departures(fleet, self.workers.of_job, context.results, context.tasks)
        self._woken = asyncio.Event()
        self._closed = asyncio.Event()
        self._news_at = self._demand_at = self._looked_at = 0.0
        self._active_at = now()
        self._arrivals_seen = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._decide_forever())
        self._spawn(self._read_status_files_forever())
        if context.can_watch_silence:
            self._spawn(self._look_for_silence_forever())

    def wake(self) -> None:
        self._news_at = now()
        self._woken.set()

    @property
    def error(self) -> JobqueueError | None:
        """What to raise for somebody who waits for this pool's workers in vain."""
        return self._messages.error_for(self._fleet.summary().stop_reason)

    async def evidence(self, key: str) -> Evidence:
        """What is known of why this job's workers died."""
        ending = next((job.reason for job in self._fleet.jobs() if job.key == key), "")
        return await self._messages.evidence(key, ending)

    async def close(self) -> None:
        """End every job, in bounded time, and stop."""
        try:
            self._fleet.close(now())
            self.wake()
            limit = self._template.policy.close_timeout + _TO_CANCEL_AND_CONFIRM
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._closed.wait(), limit)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._commands.close()

    async def _decide_forever(self) -> None:
        while True:
            self._woken.clear()
            self._notice_stall()
            with self._errors_stop_the_pool():
                self._step()
            timer = asyncio.get_running_loop().call_later(_TICK, self._woken.set)
            await self._woken.wait()
            timer.cancel()
            await asyncio.sleep(0)  # A burst of news then takes one step.

    def _notice_stall(self) -> None:
        """Before any news of jobs that ended during it."""
        seconds, self._active_at = now() - self._active_at, now()
        if seconds >= _STALL:
            self._fleet.stalled(seconds, now())

    def _step(self) -> None:
        fleet = self._fleet
        if not self.workload.is_open:  # Shut down by a client, or by its idle timeout.
            fleet.close(now())
            self._context.close_cluster()
        with self._errors_stop_the_pool():  # Jobs must be cancelled even if this fails.
            self._report_demand()
            self._context.before_step()
        actions = fleet.decide(now())
        summary = fleet.summary()
        reports = [action for action in actions if isinstance(action, Report)]
        if reports or summary.stop_reason != self._messages.explained:
            self._spawn(self._report(reports))
        if ended := [action for action in actions if isinstance(action, Forget)]:
            self._files.submit(self._client.forget, ended)
        for action in actions:
            self._carry_out(action)
        if summary.closed:
            self._closed.set()
        self._context.after_step()

    async def _report(self, reports: list[Report]) -> None:
        reports = await self._relocation.sift(reports)
        await self._messages.report(reports, self._fleet.summary().stop_reason)

    def _report_demand(self) -> None:
        if now() - self._demand_at < _TICK / 2:  # It visits every worker.
            return
        workload = self.workload
        tasks_came_and_went = workload.arrivals != self._arrivals_seen
        self._demand_at, self._arrivals_seen = now(), workload.arrivals
        busy = tasks_came_and_went or workload.busy() or self._context.somebody_waits()
        demand = self._context.results.demand(self._template.policy.walltime, busy=busy)
        self._fleet.demand(demand, now())

    def _carry_out(self, action: Action) -> None:
        if isinstance(action, Drain | Evict):
            self._context.job_leaves(action.key, action.cause)
        match action:
            case Drain() if self._departures.take(action):
                self._spawn(self._drain(action.key))
            case Evict():
                self._spawn(self._departures.evict(action))
            case Dismiss(key):
                self._spawn(self._departures.dismiss(key))
            case Revoke(tag):
                self._files.submit(self._template.folder.revoke, tag)
            case Submit() | Search() | Poll() | AskHistory() | Confirm() | Cancel():
                self._spawn(self._ask(action))

    async def _ask(self, request: Request) -> None:
        fleet, client, run = self._fleet, self._client, self._run_command
        match request:
            case Submit(tag, size):
                answer: Accepted | Rejected | None = await self._prepare(request)
                if answer is None:
                    answer = await run(client.send, request)
                self._files.submit(client.record_ids, tag, size, answer)
                fleet.submitted(answer, now())
                self._news_at = now()
            case Search(tag, size):
                found = await run(client.search, tag, size)
                self._files.submit(client.record_ids, tag, size, found)
                fleet.searched(tag, found, now())
            case Poll(job_ids):
                statuses = await run(client.poll, job_ids)
                # A job that has gone may have said why.
                await asyncio.wait([self._read_status_files()], timeout=_SLOW_FILES)
                self._notice_stall()
                fleet.polled(statuses, now())
            case AskHistory(job_ids):
                fleet.history_told(await run(client.history, job_ids), now())
            case Confirm(job_ids):
                fleet.confirmed(await run(client.poll, job_ids), now())
            case Cancel():
                fleet.cancelled(await run(client.cancel, request), now())
        self._woken.set()

    async def _prepare(self, order: Submit) -> Rejected | None:
        """Write a submission's files, but never keep a cancel waiting for long."""
        writing = self._files.run(self._client.prepare, order)
        began = now()
        try:
            while not (await asyncio.wait([writing], timeout=_SLOW_FILES))[0]:
                summary = self._fleet.summary()
                if summary.closing or summary.cancelling or now() - began >= _HANGING_FILES:
                    return Rejected(Failure.OUTAGE, self._files_hang(), sent=False)
            return writing.result()
        except Exception as error:
            return internal_error(error)
        finally:
            writing.cancel()

    def _files_hang(self) -> str:
        return f"The file system of {self._template.folder.path.parent} does not answer."

    async def _run_command(self, ask: Callable[..., _Answer], *values: Any) -> _Answer | Rejected:
        try:
            return await self._commands.run(ask, *values)
        except Exception as error:  # Such as a KeyboardInterrupt that a hook raised.
            return internal_error(error)

    async def _drain(self, key: str) -> None:
        with self._errors_stop_the_pool():
            await self._departures.drain(key)
        self._fleet.drained(key, now())
        self.wake()

    async def _look_for_silence_forever(self) -> None:
        warn = functools.partial(self._context.log, logging.WARNING)
        watch = SilenceWatch(self._context.scheduler, self.workers, warn)
        while True:
            await asyncio.sleep(_BETWEEN_LOOKS_FOR_SILENCE)
            watch.excuse(self._fleet.suspended_jobs())
            silences = await watch.unresponsive()
            self._fleet.unresponsive({key: now() - seconds for key, seconds in silences.items()})

    async def _read_status_files_forever(self) -> None:
        looked_at = 0.0
        while True:
            await asyncio.sleep(_FASTEST_LOOK if now() - self._news_at < _SLOWEST_LOOK else _TICK)
            pause = min(_LOOK_FRACTION * (now() - self._news_at), _SLOWEST_LOOK)
            pause = max(pause, self._template.folder.least_pause)
            if not self._fleet.summary().empty and now() - looked_at >= pause:
                reading = self._read_status_files()
                if not (await asyncio.wait([reading], timeout=_HANGING_FILES))[0]:
                    consequence = "New jobs cannot start until it does, but jobs can be cancelled."
                    self._context.log(logging.WARNING, f"{self._files_hang()} {consequence}")
                    await asyncio.wait([reading])
                looked_at = now()

    def _read_status_files(self) -> asyncio.Task[None]:
        """A task, so that a caller can stop waiting for it without losing what it reads."""

        async def read() -> None:
            began = now()
            try:
                files = await self._files.run(self._template.folder.take_status_files)
            except OSError:  # They are asked for again.
                return
            looked_at, self._looked_at = self._looked_at, began
            self._notice_stall()
            for file in files:
                self._relocation.job_wrote()
                if file.kind == "start":
                    self._fleet.granted(file.key, file.cores, file.gpus)
                    self._fleet.started(file.key, file.number, now(), file.word, looked_at)
                elif file.kind == "warning":
                    self._fleet.signalled(file.key, file.word, now())
                else:
                    self._fleet.exited(file.key, file.number, file.word, now())
                self.wake()

        return self._spawn(read())

    def _workers_changed(self, key: str, workers: tuple[str, ...], retired: bool) -> None:
        self._relocation.rule_out()
        self._fleet.workers_changed(key, workers, now(), retired=retired)
        self.wake()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            with self._errors_stop_the_pool():
                task.result()

    @contextlib.contextmanager
    def _errors_stop_the_pool(self) -> Iterator[None]:
        """A bug of our own must not become a silent wait."""
        try:
            yield
        except Exception as error:
            if not self._fleet.summary().stopped:
                logging.getLogger("jobqueue").error("Internal error", exc_info=error)
            self._fleet.stop(StopReason(JobqueueError, internal_error(error).message))
