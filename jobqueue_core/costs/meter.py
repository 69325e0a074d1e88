"""Measures what each pool's workers do: their tasks, CPU time and memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import WorkerState

from jobqueue_core.costs import worker_metrics
from jobqueue_core.costs.kinds import Kinds
from jobqueue_core.dask_features import Feature
from jobqueue_core.fleet import Cause, key_in
from jobqueue_core.on_nodes import add_worker_plugin
from jobqueue_core.tasks import Workload, likely_running

METERING = Feature(
    "the report lacks tasks, CPU use and memory",
    {
        "distributed:Scheduler.register_worker_plugin": "Has each worker send more metrics.",
        "distributed.scheduler:WorkerState.metrics": "Where they arrive.",
        "distributed.scheduler:WorkerState.executing": "How long the tasks in hand have run.",
    },
)

_PLUGIN_AS_TEXT = Path(worker_metrics.__file__).read_text()


@dataclass
class Readings:
    """The totals of one pool. Memory is in bytes."""

    busy_threads: int = 0
    """At the latest reading."""
    cpu_seconds: float = 0
    tasks: int = 0
    failed_tasks: int = 0
    task_seconds: float = 0
    repeated_tasks: int = 0
    repeated_seconds: dict[Ending, float] = field(default_factory=dict)
    """By what took the earlier run, or its result, away."""
    worker_limit: int = 0
    worker_peak: int = 0
    job_peak: int = 0
    """The peaks of all processes of one job on one node, added up."""
    spilled: int = 0
    deaths: int = 0
    """Workers that went unasked while they had tasks."""
    unfinished: set[Key] = field(default_factory=set)
    """Tasks whose run was cut short, and that have not finished since."""
    out_of_memory: bool = False
    grants: dict[str, str] = field(default_factory=dict)
    """By key, what jobs have said of their size since this was last emptied."""


@dataclass(eq=False)
class Ending:
    """Why a job's workers went. That may be known only after their work has been done again."""

    cause: Cause | None = None
    """None stands for a result that Dask let go of."""
    out_of_memory: bool = False


@dataclass
class _Watched:
    """One worker, and what it has already been counted for."""

    state: WorkerState
    readings: Readings
    job: str
    ending: Ending
    cpu_seconds: float = 0
    peak: int = 0
    helpers: int | None = None


class Meter(SchedulerPlugin):
    """Hears of each finished task, and reads the workers' latest heartbeats when it is told to."""

    def __init__(self, pool_ids: Iterable[str]) -> None:
        self.readings = {pool_id: Readings() for pool_id in pool_ids}
        self.endings: WeakValueDictionary[str, Ending] = WeakValueDictionary()
        """By job's key, for as long as anything may come to be counted against it."""
        self.kinds = Kinds()
        self._watched: dict[str, _Watched] = {}
        self._done: dict[Key, Ending] = {}
        """For each task that has finished, what a second run would be put down to."""
        self._released = Ending()
        self._cut_short: dict[Key, list[tuple[_Watched, float]]] = {}
        """The runs that a task lost. They count as repeated once it has finished or failed."""

    async def install(self, scheduler: Scheduler, workload: Workload) -> None:
        self._scheduler, self._workload = scheduler, workload
        scheduler.add_plugin(self, name="jobqueue-meter")
        await add_worker_plugin(scheduler, "jobqueue-usage", _PLUGIN_AS_TEXT, "UsageMetrics")

    def read(self) -> None:
        for readings in self.readings.values():
            readings.busy_threads = 0
        for watched in self._watched.values():
            ws = watched.state
            _read_heartbeat(watched, self.kinds)
            watched.readings.busy_threads += min(len(ws.processing), ws.nthreads)
        _add_up_jobs(self._watched.values())

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        ws = scheduler.workers[worker]
        if readings := self.readings.get(str(ws.name).partition("-")[0]):
            job = key_in(str(ws.name))
            ending = self.endings.setdefault(job, Ending(Cause.FAULT))
            self._watched[worker] = _Watched(ws, readings, job, ending)
            readings.worker_limit = ws.memory_limit or 0

    def log_event(self, topic: str, msg: Any) -> None:
        if not isinstance(msg, dict):
            return
        if topic == worker_metrics.METRIC and (watched := self._watched.get(msg.get("worker", ""))):
            before = watched.peak
            _take_figures(watched, msg, self.kinds)
            if watched.peak > before:  # The report may be asked for before the next reading.
                self._add_up(watched.job)
        elif (watched := self._watched.get(topic)) and msg.get("action") == "remove-worker":
            # Only this event says which tasks and results the worker had.
            ws, has_died = watched.state, not msg.get("expected")
            watched.readings.deaths += bool(ws.processing and has_died)
            for ts in likely_running(ws) if has_died else ws.executing.keys() & ws.processing:
                seconds, kind = ws.executing.get(ts, 0), self.kinds[ts.prefix.name]
                watched.readings.unfinished.add(ts.key)
                self._cut_short.setdefault(ts.key, []).append((watched, seconds))
                kind.ran(seconds)
            for key in self._done.keys() & msg.get("lost-computed-tasks", ()):
                self._done[key] = watched.ending

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        if watched := self._watched.get(worker):
            _read_heartbeat(watched, self.kinds)
            self._add_up(watched.job)
            del self._watched[worker]

    def _add_up(self, job: str) -> None:
        _add_up_jobs(each for each in self._watched.values() if each.job == job)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "forgotten":
            self._done.pop(key, None)
            self._cut_short.pop(key, None)
        if finish not in ("memory", "erred"):
            return
        ts = self._scheduler.tasks[key]
        if finish == "erred" and ts.exception_blame is not ts:  # It only depends on a failed one.
            return
        if finish == "erred" and self._workload.given_up.is_why_it_failed(ts):
            return  # It runs once its pool goes on.
        watched, wasted = self._watched.get(details.get("worker", "")), self._cut_short.pop(key, [])
        kind, steps = self.kinds[ts.prefix.name], details.get("startstops", ())
        seconds = sum(s["stop"] - s["start"] for s in steps if s["action"] == "compute")
        for where, its_seconds in wasted:
            _count_repeat(where.readings, where.ending, its_seconds)
        kind.repeats += max(0, len(wasted) + bool(watched) + (key in self._done) - 1)
        kind.failures += finish == "erred"
        if watched:
            kind.ran(seconds)
        if finish == "erred" and (watched or wasted):
            (watched or wasted[-1][0]).readings.failed_tasks += 1
        elif watched:
            watched.readings.tasks += 1
            watched.readings.unfinished.discard(key)
            watched.readings.task_seconds += seconds
            if key in self._done:
                _count_repeat(watched.readings, self._done[key], seconds)
            self._done[key] = self._released


def _count_repeat(readings: Readings, ending: Ending, seconds: float) -> None:
    readings.repeated_tasks += 1
    readings.repeated_seconds[ending] = readings.repeated_seconds.get(ending, 0) + seconds


def _read_heartbeat(watched: _Watched, kinds: Kinds) -> None:
    metrics, readings = watched.state.metrics, watched.readings
    readings.spilled = max(readings.spilled, metrics.get("spilled_bytes", {}).get("memory", 0))
    if figures := metrics.get(worker_metrics.METRIC):
        _take_figures(watched, figures, kinds)


def _take_figures(watched: _Watched, figures: Mapping[str, Any], kinds: Kinds) -> None:
    """Add what is new to its pool's totals. They may be older than the last."""
    readings = watched.readings
    if watched.helpers is None:
        readings.grants[watched.job] = figures["granted"]
    readings.cpu_seconds += max(0, figures["cpu_seconds"] - watched.cpu_seconds)
    watched.cpu_seconds = max(watched.cpu_seconds, figures["cpu_seconds"])
    watched.peak, watched.helpers = max(watched.peak, figures["peak"]), figures["helpers"]
    for name, peak in figures["kinds"].items():
        kinds[name].peak_memory = max(kinds[name].peak_memory, peak)
    readings.worker_peak = max(readings.worker_peak, watched.peak)


def _add_up_jobs(workers: Iterable[_Watched]) -> None:
    """The workers of a job on one node share their nanny's process and their fork server."""
    totals: dict[tuple[str, str], int] = {}
    for each in workers:
        place = each.job, each.state.host
        totals[place] = totals.get(place, each.helpers or 0) + each.peak
        each.readings.job_peak = max(each.readings.job_peak, totals[place])
