"""Measures what each pool's workers do: their tasks, CPU time and memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import WorkerState

from jobqueue_core.costs import worker_metrics
from jobqueue_core.dask_features import Feature
from jobqueue_core.fleet import key_in
from jobqueue_core.on_nodes import add_worker_plugin

METERING = Feature(
    "the report lacks tasks, CPU use and memory",
    {
        "distributed:Scheduler.register_worker_plugin": "Has each worker send two more metrics.",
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
    task_seconds: float = 0
    repeated_tasks: int = 0
    repeated_seconds: float = 0
    worker_limit: int = 0
    worker_peak: int = 0
    job_peak: int = 0
    """The peaks of one job's workers, added up."""
    spilled: int = 0
    deaths: int = 0
    """Workers that went unasked while they had tasks."""


@dataclass
class _Watched:
    """One worker, and what it has already been counted for."""

    state: WorkerState
    readings: Readings
    job: str
    cpu_seconds: float = 0
    executing: dict[Key, float] = field(default_factory=dict)


class Meter(SchedulerPlugin):
    """Hears of each finished task, and reads the workers' latest heartbeats when it is told to."""

    def __init__(self, pool_ids: Iterable[str]) -> None:
        self.readings = {pool_id: Readings() for pool_id in pool_ids}
        self._watched: dict[str, _Watched] = {}
        self._done: set[Key] = set()
        self._cut_short: dict[Key, list[tuple[Readings, float]]] = {}
        """The runs that a task lost. They count as repeated once it has finished."""

    async def install(self, scheduler: Scheduler) -> None:
        scheduler.add_plugin(self, name="jobqueue-meter")
        await add_worker_plugin(scheduler, "jobqueue-usage", _PLUGIN_AS_TEXT, "UsageMetrics")

    def read(self) -> None:
        for readings in self.readings.values():
            readings.busy_threads = 0
        job_peaks: dict[str, int] = {}
        for watched in self._watched.values():
            ws, readings = watched.state, watched.readings
            job_peaks[watched.job] = job_peaks.get(watched.job, 0) + _read_heartbeat(watched)
            readings.job_peak = max(readings.job_peak, job_peaks[watched.job])
            readings.busy_threads += min(len(ws.processing), ws.nthreads)
            watched.executing = {ts.key: seconds for ts, seconds in ws.executing.items()}

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        ws = scheduler.workers[worker]
        if readings := self.readings.get(str(ws.name).partition("-")[0]):
            self._watched[worker] = _Watched(ws, readings, key_in(str(ws.name)))
            readings.worker_limit = ws.memory_limit or 0

    def log_event(self, topic: str, msg: Any) -> None:
        """Only the event of a removal says which tasks the worker had."""
        watched = self._watched.get(topic)
        if watched and isinstance(msg, dict) and (tasks := msg.get("processing-tasks")):
            if not msg.get("expected"):
                watched.readings.deaths += 1
            for key in watched.executing.keys() & tasks:
                run = watched.readings, watched.executing[key]
                self._cut_short.setdefault(key, []).append(run)

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        if watched := self._watched.pop(worker, None):
            watched.readings.job_peak = max(watched.readings.job_peak, _read_heartbeat(watched))

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "forgotten":
            self._done.discard(key)
            self._cut_short.pop(key, None)
        elif finish == "memory" and (watched := self._watched.get(details.get("worker", ""))):
            steps = details.get("startstops", ())
            seconds = sum(s["stop"] - s["start"] for s in steps if s["action"] == "compute")
            watched.readings.tasks += 1
            watched.readings.task_seconds += seconds
            wasted = self._cut_short.pop(key, [])
            if key in self._done:
                wasted.append((watched.readings, seconds))
            self._done.add(key)
            for readings, lost in wasted:
                readings.repeated_tasks += 1
                readings.repeated_seconds += lost


def _read_heartbeat(watched: _Watched) -> int:
    """Add what is new to its pool's totals, and return its peak of memory."""
    metrics, readings = watched.state.metrics, watched.readings
    cpu_seconds = metrics.get(worker_metrics.CPU_SECONDS, watched.cpu_seconds)
    readings.cpu_seconds += cpu_seconds - watched.cpu_seconds
    watched.cpu_seconds = cpu_seconds
    peak: int = metrics.get(worker_metrics.PEAK_MEMORY, 0)
    readings.worker_peak = max(readings.worker_peak, peak)
    readings.spilled = max(readings.spilled, metrics.get("spilled_bytes", {}).get("memory", 0))
    return peak
