"""Decides when an owner ends, and whether its campaign then rests, moves on or is discarded."""

from __future__ import annotations

import contextlib
import enum
import logging
import math
import signal
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from jobqueue_core import logs
from jobqueue_core.costs import PoolReport, SchedulerJob
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.scheduler_job import clock
from jobqueue_core.detached.service import Service
from jobqueue_core.errors import ConfigError

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# Seconds to park results: after a signal, which a kill may follow within 30 s, and at leisure.
_AT_SHORT_NOTICE, _AT_LEISURE = 12, 3600
# A campaign whose pools have stopped rests after this many seconds without use.
_STOPPED_FOR = 30


class Then(enum.Enum):
    """What becomes of the campaign."""

    DISCARDED = enum.auto()
    RESTS = enum.auto()
    UP_TO_THE_MONITOR = enum.auto()
    ANOTHER_OWNERS = enum.auto()


class End(NamedTuple):
    """Why an owner ends, and until when its jobs may finish their tasks and park their results."""

    then: Then
    message: str = ""
    finish_by: float = 0
    leave_by: float = 0


class Lifetime:
    """Reads the signals, the files and the clocks. It runs in the main thread."""

    def __init__(
        self, files: ClusterFiles, is_owner: Callable[[], bool], granted: tuple[int, int]
    ) -> None:
        self._files, self._is_owner, self._granted = files, is_owner, granted
        self._began = time.time()
        self.job: dict[str, Any] | None = None
        """The latest that could be read of the `Record.JOB`."""
        self._spent: dict[str, Any] = {}
        self.signal: signal.Signals | None = None
        self._signalled_at = math.inf
        self._used_at, self._arrivals = time.monotonic(), 0
        for number in _SIGNALS:
            signal.signal(number, self._hear)

    def begin(self, service: Service) -> None:
        self._service, self._served = service, service.served
        self._spent = self._files.read(Record.SPENT) or {}
        self._count_own_job()
        with contextlib.suppress(OSError):  # Or the first status would say that all is spent.
            self._apply_limit()

    def reason_to_end(self, figures: dict[str, Any]) -> End | None:
        """``figures`` are those of the status, and of how the cluster is used."""
        files, now = self._files, time.time()
        with contextlib.suppress(OSError):  # They are asked for again.
            if not self._is_owner():
                return End(Then.ANOTHER_OWNERS, "Another process has taken its place.")
            if files.has(Record.STOP) or self._service.is_shut_down:
                return End(Then.DISCARDED)
            if files.has(Record.ENDING):  # The monitor has given the job up.
                return End(Then.RESTS, "", now, now + _AT_SHORT_NOTICE)
            if files.has(Record.REST):
                return End(Then.RESTS, "It was given other options.", now, now + _AT_LEISURE)
            self.job = (self.job and files.read(Record.JOB)) or self.job
            if self._apply_limit():
                files.remove(Record.LIMIT)
        if self._served.cluster.status.name != "running":
            return End(Then.RESTS, "Its Dask scheduler was closed.")
        if self.signal and self.job:
            message = (
                f"Its scheduler_job, {self.job.get('id')}, was cancelled or ended by the site."
            )
            return End(Then.UP_TO_THE_MONITOR, message, now, now + _AT_SHORT_NOTICE)
        if self.signal:
            return End(
                Then.RESTS, f"Its process was sent {self.signal.name}.", now, now + _AT_SHORT_NOTICE
            )
        return (self.job and self._watch_job(self.job, figures)) or self._watch_use(figures)

    def latest_leave(self) -> float:
        """While jobs are drained, a signal or the walltime may leave less time than there was."""
        if self.signal:
            return self._signalled_at + _AT_SHORT_NOTICE
        return self._leaving(self.job, {}).leave if self.job else math.inf

    def _hear(self, number: int, frame: object) -> None:
        self.signal, self._signalled_at = signal.Signals(number), time.time()

    def _apply_limit(self) -> bool:
        """Returns whether `jobqueue budget` has given a new one."""
        if limit := self._files.read(Record.LIMIT):
            with contextlib.suppress(ConfigError):
                self._served.cluster.max_core_hours = limit.get("max_core_hours")
            self._used_at = time.monotonic()
        return bool(limit)

    def _count_own_job(self) -> None:
        if self.job:
            own = clock.for_the_bill(self.job, self._spent, self._granted, self._began, time.time())
            self._served.bill.count_scheduler_job(own)
        elif self._spent:
            self._served.bill.count_scheduler_job(
                SchedulerJob(0, 0, others=PoolReport(**self._spent))
            )

    def _leaving(self, job: dict[str, Any], figures: dict[str, Any]) -> clock.Leaving:
        deadline = clock.deadline_of(job, self._began)
        walltime = deadline - job.get("started_at", self._began)
        if job.get("notice_at"):  # It is pre-empted, and has only what is left since then.
            walltime = min(walltime, 2 * max(0, deadline - job["notice_at"]))
        return clock.leaving(
            walltime, deadline, figures.get("longest_task", 0), figures.get("parking_seconds", 0)
        )

    def _watch_job(self, job: dict[str, Any], figures: dict[str, Any]) -> End | None:
        own, now, times = (
            f"Its scheduler_job, {job.get('id')},",
            time.time(),
            self._leaving(job, figures),
        )
        self._count_own_job()
        if self._served.bill.ends_scheduler_job():
            return End(Then.RESTS, f"{own} has spent the rest of max_core_hours.", now, now + 3)
        then = Then.UP_TO_THE_MONITOR if figures["has_work"] else Then.RESTS
        if job.get("notice_at"):
            finish = min(times.finish, now + _AT_SHORT_NOTICE)
            return End(
                then,
                f"{own} is being taken away by the site.",
                finish,
                min(times.leave, finish + _AT_LEISURE),
            )
        # Two jobs would be billed. But whoever is connected has been told of a later time.
        can_move = job.get("next_started_at") and not figures["has_clients"]
        if now >= times.drain or can_move:
            return End(then, f"{own} reached its walltime.", times.finish, times.leave)
        if now < times.warn:
            self._service.notice = None  # The site may have given it more time.
        elif not self._service.notice:
            self._announce(
                f"The cluster {self._files.name!r} will leave its scheduler_job in "
                f"{timedelta(seconds=round(times.drain - now))}, at "
                f"{time.strftime('%H:%M:%S %Z', time.localtime(times.drain))}, for its walltime. "
                "What is published goes on, and the same call connects again. "
                "Other futures are lost."
            )
        return None

    def _announce(self, message: str) -> None:
        """Warn every client too, and each handle that attaches later."""
        logs.tell_user(logging.WARNING, message)
        self._service.notice = self._service.tell(logging.WARNING, message)
        # A client passes what it gets on this topic to warnings.warn.
        cluster = self._served.cluster
        cluster.loop.add_callback(cluster.scheduler.log_event, "warn", message)

    def _watch_use(self, figures: dict[str, Any]) -> End | None:
        if figures["is_in_use"] or figures["arrivals"] != self._arrivals:
            self._used_at, self._arrivals = time.monotonic(), figures["arrivals"]
        limit, now = self._served.options.idle_limit, time.time()
        unused = time.monotonic() - max(self._used_at, self._service.last_call)
        is_stopped = figures["stopped"] and figures["has_work"]
        if is_stopped and unused >= min(_STOPPED_FOR, limit.total_seconds()):
            return End(Then.RESTS, figures["stopped"], now, now + _AT_LEISURE)
        if unused >= limit.total_seconds():
            message = f"It had no client and no task for {limit} (idle_limit)."
            return End(Then.RESTS, message, now, now + _AT_LEISURE)
        return None
