"""What to ask for next time. Too much costs a little, and too little kills jobs, so it is wary."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from jobqueue_core.costs.budget import SECONDS_PER_HOUR
from jobqueue_core.costs.report import PoolReport
from jobqueue_core.views import text

_MIB, _GIB = 2**20, 2**30
# Either of these is enough work to go on.
_ENOUGH_TASKS, _ENOUGH_TASK_SECONDS = 20, 5
# Dask starts to spill when a worker holds this fraction of its memory, and pauses at the second.
_SPILLS_AT, _PAUSES_AT = 0.6, 0.8
# For a job's nanny and fork server, which the batch scheduler counts too. No worker gets less.
_OVERHEAD = 256 * _MIB
# Less is suggested only if it is at most this fraction of what was asked for.
_WORTH_CHANGING = 0.7
# The walltime suggested is this multiple of the longest run, rounded up to these seconds.
_WALLTIME_HEADROOM, _WALLTIME_STEP = 2, 600
# Core-hours below which idleness and the like are not worth a word.
_NOTICEABLE = 0.05
_MOSTLY_IDLE, _OFTEN_REPEATED = 0.5, 0.1
# A worker that takes this many cores while all its threads have tasks is held back by the GIL.
_ONE_CORE = 0.7, 1.2


@dataclass(frozen=True, kw_only=True)
class Observations:
    """What the advice rests on, beside the report's own figures."""

    processes: int = 1
    threads: int | None = 1
    task_seconds: float = 0
    worker_peak: int = 0
    """The most memory that any one worker took."""
    spilled: int = 0
    """The most that any one worker had on disk."""
    deaths: int = 0
    """Jobs that failed, and workers that died with tasks. Their true peak was never heard of."""
    walltime: float | None = None
    longest_run: float = 0
    adapts: bool = False
    is_final: bool = False


def with_advice(report: PoolReport, observed: Observations) -> PoolReport:
    options: dict[str, tuple[str, str] | None] = {}
    if report.tasks >= _ENOUGH_TASKS or observed.task_seconds >= _ENOUGH_TASK_SECONDS:
        options = {"memory": _memory(report, observed), "walltime": _walltime(observed)}
    found = {name: each for name, each in options.items() if each}
    lines = [f'{name}="{value}": {why}' for name, (value, why) in found.items()]
    return dataclasses.replace(
        report,
        suggestions={name: value for name, (value, _) in found.items()},
        advice=(*lines, *_remarks(report, observed)),
    )


def _memory(report: PoolReport, observed: Observations) -> tuple[str, str] | None:
    """Workers share a job's memory equally, so each needs what the largest did."""
    if not report.memory or not observed.worker_peak:
        return None
    each = report.memory / observed.processes
    per_worker = max((observed.worker_peak + observed.spilled) / _SPILLS_AT, _OVERHEAD)
    needed = observed.processes * per_worker + _OVERHEAD
    step = _GIB if needed > 2 * _GIB else _OVERHEAD
    needed = math.ceil(needed / step) * step
    value = f"{needed // _GIB}GiB" if needed % _GIB == 0 else f"{needed // _MIB}MiB"
    why = f"a worker took at most {text.size(observed.worker_peak)} of its {text.size(int(each))}"
    if observed.spilled:
        why += f", and spilled {text.size(observed.spilled)} to disk"
    if observed.spilled or observed.worker_peak >= _PAUSES_AT * each:
        return (value, f"{why}.") if needed > report.memory else None
    if needed <= _WORTH_CHANGING * report.memory and not observed.deaths:
        return value, f"{why}."
    return None


def _walltime(observed: Observations) -> tuple[str, str] | None:
    """Only at the end, since until then any job may yet need all of its time."""
    needed = math.ceil(_WALLTIME_HEADROOM * observed.longest_run / _WALLTIME_STEP) * _WALLTIME_STEP
    if not observed.is_final or not 0 < needed <= _WORTH_CHANGING * (observed.walltime or 0):
        return None
    why = f"no job ran for more than {text.duration(observed.longest_run)}"
    return f"{needed // 60}m", f"{why}, and shorter jobs tend to start sooner."


def _remarks(report: PoolReport, observed: Observations) -> list[str]:
    if report.core_hours < _NOTICEABLE:
        return []
    lines = []
    if report.idle_core_hours > _MOSTLY_IDLE * report.core_hours:
        remedy = "Ask for fewer cores" if observed.adapts else "Use adapt(), or ask for fewer cores"
        idle = text.percent(report.idle_core_hours, report.core_hours)
        lines.append(f"{remedy}: they had no task for {idle} of the time.")
    task_hours, threads = observed.task_seconds / SECONDS_PER_HOUR, observed.threads or 1
    cores_per_worker = threads * report.cpu_hours / task_hours if task_hours >= _NOTICEABLE else 0
    if threads > 1 and _ONE_CORE[0] <= cores_per_worker <= _ONE_CORE[1]:
        lines.append(
            f"Try processes={observed.processes * threads}: each worker's {threads} threads took "
            "about one core between them, as tasks that hold the GIL do."
        )
    if report.repeated_core_hours > _OFTEN_REPEATED * report.core_hours:
        repeated = text.percent(report.repeated_core_hours, report.core_hours)
        lines.append(
            f"{repeated} of the time went on work that was done twice. See the warnings in "
            "cluster.get_logs(), and persist() results that are needed again."
        )
    return lines
