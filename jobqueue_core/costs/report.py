"""What a cluster has cost and how well it was used: the value that ``cluster.report()`` returns."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jobqueue_core.costs.history import Plot, Sample, plot_of
from jobqueue_core.views import html, text

SCHEDULER_JOB = "scheduler_job"
"""The name, among the pools, of the job that the cluster itself runs in."""

_KINDS_SHOWN = 10
_SUMS_OF_POOLS = (
    *("jobs_submitted", "jobs_started", "jobs_failed", "core_hours", "gpu_hours", "cpu_hours"),
    *("idle_core_hours", "tasks", "failed_tasks", "repeated_tasks", "repeated_core_hours"),
)
_NOT_ENOUGH = "Nothing to change, or not yet enough to go on."


@dataclass(frozen=True, kw_only=True)
class PoolReport:
    """One pool's bill. Memory is in bytes, for one job on one node, as ``memory=`` is."""

    jobs_submitted: int = 0
    jobs_started: int = 0
    jobs_failed: int = 0
    """Those that could not start, crashed, or were pre-empted without time to drain."""
    core_hours: float = 0
    """The cores that its jobs were granted, times the hours that they held them."""
    gpu_hours: float = 0
    queue_seconds: float = 0
    """The mean over all jobs, including those that still wait or were cancelled first."""
    longest_queue_seconds: float = 0
    cpu_hours: float = 0
    """The CPU time of the workers and their finished subprocesses."""
    idle_core_hours: float = 0
    """Held, but with no task to run. It includes the start and the end of each job."""
    peak_memory: int | None = None
    """The peaks of one job's processes added up, with the programs that tasks start."""
    memory: int | None = None
    """What was asked for, or else what the workers were given."""
    tasks: int = 0
    """How many finished."""
    failed_tasks: int = 0
    """How many raised an error, or were given up. Those that depend on them are not counted, nor
    those that only wait for a stopped pool."""
    repeated_tasks: int = 0
    """Task runs that were repeated, because a worker ended or a result was lost."""
    repeated_core_hours: float = 0
    suggestions: dict[str, str] = field(default_factory=dict)
    """Options for next time, ready to be passed as keywords."""
    advice: tuple[str, ...] = ()
    """The suggestions with their reasons, and other advice."""

    @property
    def cpu_use(self) -> float:
        """`cpu_hours` as a fraction of `core_hours`."""
        return self.cpu_hours / self.core_hours if self.core_hours else 0

    def after(self, earlier: PoolReport) -> PoolReport:
        """With what an earlier owner of the campaign has added up."""
        both = earlier, self
        waits = sum(each.queue_seconds * each.jobs_submitted for each in both)
        return dataclasses.replace(
            self if self.tasks or self.advice else earlier,
            queue_seconds=waits / max(1, earlier.jobs_submitted + self.jobs_submitted),
            **_combined(both, sum, _SUMS_OF_POOLS),
            **_combined(both, max, ("longest_queue_seconds", "peak_memory", "memory")),
        )

    def cells(self) -> dict[str, str]:
        """Each figure in words, under its heading."""
        queue, longest = map(text.duration, (self.queue_seconds, self.longest_queue_seconds))
        idle, repeated = map(text.hours, (self.idle_core_hours, self.repeated_core_hours))
        memory = f"{text.size(self.peak_memory)} of {text.size(self.memory)}"
        failed = f"; {self.jobs_failed} failed" if self.jobs_failed else ""
        return {
            "Jobs started": f"{self.jobs_started} of {self.jobs_submitted}{failed}",
            "Core-hours": text.hours(self.core_hours),
            "GPU-hours": text.hours(self.gpu_hours),
            "Time in the queue": f"{queue}, at most {longest}",
            "CPU use": f"{self.cpu_use:.0%} of the cores held",
            "Peak memory": memory if self.peak_memory else "unknown",
            "Idle": f"{idle} core-hours ({text.percent(self.idle_core_hours, self.core_hours)})",
            "Tasks": f"{self.tasks} finished, {self.failed_tasks} failed",
            "Done twice": f"{self.repeated_tasks} runs, {repeated} core-hours",
        }


@dataclass(frozen=True, kw_only=True)
class TaskReport:
    """The tasks of one kind, in all pools."""

    runs: int = 0
    repeats: int = 0
    """Runs of a task that had run before, because a worker ended or a result was lost."""
    failures: int = 0
    """Tasks that raised an error, or were given up."""
    seconds: float = 0
    """Of all runs together."""
    longest_seconds: float = 0
    peak_memory: int | None = None
    """The most bytes that a worker held while it ran one, with the programs that tasks start."""
    advice: tuple[str, ...] = ()
    """What to ask for next time."""

    def after(self, earlier: TaskReport) -> TaskReport:
        """With what an earlier owner of the campaign has added up."""
        return TaskReport(
            advice=self.advice or earlier.advice,
            **_combined((earlier, self), sum, ("runs", "repeats", "failures", "seconds")),
            **_combined((earlier, self), max, ("longest_seconds", "peak_memory")),
        )

    def cells(self) -> dict[str, object]:
        return {
            "Runs": self.runs,
            "Repeats": self.repeats,
            "Failures": self.failures,
            "Time": text.duration(self.seconds),
            "Longest": text.duration(self.longest_seconds),
            "Peak memory": text.size(self.peak_memory),
        }


@dataclass(frozen=True, kw_only=True, repr=False)
class ClusterReport:
    """A cluster's bill, as it stood at one moment. Times are in seconds since the epoch."""

    name: str
    id: str
    state: str
    """``running``, ``stopped``, ``resting``, ``closed``, ``crashed``, or ``unknown`` from afar."""
    started_at: float
    as_of: float
    max_core_hours: float | None
    pools: dict[str, PoolReport]
    """By name. A cluster without named pools has one, ``"default"``.

    The job that the cluster itself runs in, if any, is listed as ``"scheduler_job"``.
    """
    history: tuple[Sample, ...] = ()
    reason: str = ""
    """Why it has stopped submitting jobs, or rests."""
    tasks: dict[str, TaskReport] = field(default_factory=dict)
    """By kind, which is the name that the dashboard shows. The table has the first ten."""

    def __setstate__(self, state: dict[str, object]) -> None:
        """A detached cluster of release 0.1 sends one without ``tasks``."""
        vars(self).update({"tasks": {}, **state})

    @property
    def core_hours(self) -> float:
        return sum(pool.core_hours for pool in self.pools.values())

    @property
    def gpu_hours(self) -> float:
        return sum(pool.gpu_hours for pool in self.pools.values())

    @property
    def peak_memory(self) -> int | None:
        """The largest of any job of workers."""
        pools = (pool for name, pool in self.pools.items() if name != SCHEDULER_JOB)
        return max((pool.peak_memory or 0 for pool in pools), default=0) or None

    @property
    def headline(self) -> str:
        used = f"{text.hours(self.core_hours)} core-hours"
        if self.max_core_hours is not None:
            used += f" of max_core_hours={self.max_core_hours:.12g}"
        lasted = text.duration(self.as_of - self.started_at)
        why = f". {self.reason.splitlines()[0]}" if self.reason else ""
        return f"{self.name} ({self.state}): {used}, in {lasted}{why}"

    @property
    def rows(self) -> list[list[str]]:
        """The table: a row for each figure, and a column for each pool."""
        columns = [pool.cells() for pool in self.pools.values()]
        figures = ([name, *(column[name] for column in columns)] for name in PoolReport().cells())
        return [["Pool", *self.pools], *figures]

    @property
    def task_rows(self) -> list[list[object]]:
        """The second table: a row for each kind of task. It is empty if none has run."""
        rows = [[name, *kind.cells().values()] for name, kind in self.tasks.items()]
        return [["Task", *TaskReport().cells()], *rows[:_KINDS_SHOWN]] if rows else []

    @property
    def advice(self) -> list[str]:
        """That of all pools, and for the tasks in the table."""
        lines = [
            f"Pool {json.dumps(name, ensure_ascii=False)}: {line}" if len(self.pools) > 1 else line
            for name, pool in self.pools.items()
            for line in pool.advice
        ]
        for name, kind in list(self.tasks.items())[:_KINDS_SHOWN]:
            named = json.dumps(name, ensure_ascii=False)
            lines += [f"For {named}, ask for {line}." for line in kind.advice]
        return lines or [_NOT_ENOUGH]

    @property
    def plot(self) -> Plot | None:
        return plot_of(self.history)

    def __repr__(self) -> str:
        advice = "".join(f"\n  {text.printable(line)}" for line in self.advice)
        tables = [text.table(rows) for rows in (self.rows, self.task_rows) if rows]
        return "\n\n".join([text.printable(self.headline), *tables, f"Next time:{advice}"])

    def _repr_html_(self) -> str:
        return html.render("report", report=self)


def _combined(
    reports: Sequence[object], how: Callable[..., Any], names: Iterable[str]
) -> dict[str, Any]:
    """A figure that none of them knows stays unknown."""
    figures = {name: [getattr(each, name) for each in reports] for name in names}
    known = {name: [f for f in each if f is not None] for name, each in figures.items()}
    return {name: how(each) if each else None for name, each in known.items()}
