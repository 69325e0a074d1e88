"""What to ask for next time. Too much costs a little, and too little kills jobs, so it is wary."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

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
# After a job was killed for its memory or its time, this many times as much is suggested.
_AFTER_A_KILL = 4
# Core-hours below which idleness and the like are not worth a word.
_NOTICEABLE = 0.05
_MOSTLY_IDLE, _OFTEN_REPEATED = 0.5, 0.1
# A worker that takes this many cores while all its threads have tasks is held back by the GIL.
_ONE_CORE = 0.7, 1.2


class Waste(enum.Enum):
    """Why work was done twice, and what to do about it."""

    WALLTIME = "jobs reached their walltime. Ask for a longer one"
    MEMORY = "workers ran out of memory. Ask for more, or split the work into smaller tasks"
    INTERRUPTION = "the site took jobs away. Use a queue that is not pre-empted, or shorter tasks"
    BUDGET = "max_core_hours ended jobs. Set it higher from the start"
    CRASH = "workers died. Their logs say why: see `jobqueue logs`"
    NO_TIME_TO_MOVE = "jobs were given up while they had work. Scale down when they are idle"
    RELEASED = "results were let go of and needed again. persist() those"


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
    """Jobs that failed, and tasks that never finished. Their true peak was never heard of."""
    out_of_memory: bool = False
    left_to_other_pools: Collection[str] = ()
    """The options for which every task that needed more has found it in another pool."""
    repeated_seconds: Mapping[Waste, float] = field(default_factory=dict)
    cores_granted: int | None = None
    """For each node, if that is more than was asked for."""
    walltime: float | None = None
    longest_run: float = 0
    set_otherwise: Collection[str] = ()
    """The options that would change nothing, since the user's own directives overrule them."""
    adapts: bool = False
    is_final: bool = False


def with_advice(report: PoolReport, observed: Observations) -> PoolReport:
    options: dict[str, tuple[str, str] | None] = {}
    if report.tasks >= _ENOUGH_TASKS or observed.task_seconds >= _ENOUGH_TASK_SECONDS:
        options = {
            "memory": _less_memory(report, observed),
            "walltime": _shorter_walltime(observed),
        }
    # One failure is enough to ask for more.
    more = {"memory": _more_memory(report, observed), "walltime": _longer_walltime(observed)}
    options |= {name: each for name, each in more.items() if each}
    options = {n: each for n, each in options.items() if n not in observed.left_to_other_pools}
    found = {name: each for name, each in options.items() if each}
    lines = [
        f"Make your own directive ask for {value} of {name}: {why}"
        if name in observed.set_otherwise
        else f'{name}="{value}": {why}'
        for name, (value, why) in found.items()
    ]
    found = {name: each for name, each in found.items() if name not in observed.set_otherwise}
    return dataclasses.replace(
        report,
        suggestions={name: value for name, (value, _) in found.items()},
        advice=(*lines, *_remarks(report, observed)),
    )


def _more_memory(report: PoolReport, observed: Observations) -> tuple[str, str] | None:
    if not report.memory:
        return None
    needed = _memory_for(observed)
    if observed.out_of_memory:  # The peak that ended it was never measured.
        why = f"a worker was killed for exceeding the job's {text.size(report.memory)}."
        return _as_size(max(needed, _AFTER_A_KILL * report.memory)), why
    each = report.memory / observed.processes
    if (observed.spilled or observed.worker_peak >= _PAUSES_AT * each) and needed > report.memory:
        return _as_size(needed), _peak_in_words(report.memory, observed)
    return None


def _less_memory(report: PoolReport, observed: Observations) -> tuple[str, str] | None:
    if not report.memory or not observed.worker_peak or observed.deaths or observed.spilled:
        return None
    if observed.cores_granted:  # More workers are suggested, which will need it.
        return None
    needed = _memory_for(observed)
    if needed > _WORTH_CHANGING * report.memory:
        return None
    return _as_size(needed), _peak_in_words(report.memory, observed)


def _memory_for(observed: Observations) -> int:
    """Workers share a job's memory equally, so each needs what the largest did."""
    per_worker = max((observed.worker_peak + observed.spilled) / _SPILLS_AT, _OVERHEAD)
    needed = observed.processes * per_worker + _OVERHEAD
    step = _GIB if needed > 2 * _GIB else _OVERHEAD
    return math.ceil(needed / step) * step


def _as_size(nbytes: int) -> str:
    return f"{nbytes // _GIB}GiB" if nbytes % _GIB == 0 else f"{math.ceil(nbytes / _MIB)}MiB"


def _peak_in_words(memory: int, observed: Observations) -> str:
    each = text.size(memory // observed.processes)
    words = f"a worker took at most {text.size(observed.worker_peak)} of its {each}"
    if observed.spilled:
        words += f", and spilled {text.size(observed.spilled)} to disk"
    return f"{words}."


def _longer_walltime(observed: Observations) -> tuple[str, str] | None:
    lost = observed.repeated_seconds.get(Waste.WALLTIME, 0)
    if not observed.walltime or not lost or lost < _OFTEN_REPEATED * observed.task_seconds:
        return None
    needed = math.ceil(_AFTER_A_KILL * observed.walltime / _WALLTIME_STEP) * _WALLTIME_STEP
    why = f"{text.duration(lost)} of work was lost when jobs reached their walltime."
    return f"{needed // 60}m", why


def _shorter_walltime(observed: Observations) -> tuple[str, str] | None:
    """Only at the end, since until then any job may yet need all of its time."""
    needed = math.ceil(_WALLTIME_HEADROOM * observed.longest_run / _WALLTIME_STEP) * _WALLTIME_STEP
    if observed.deaths or not observed.is_final:
        return None
    if not 0 < needed <= _WORTH_CHANGING * (observed.walltime or 0):
        return None
    why = f"no job ran for more than {text.duration(observed.longest_run)}"
    return f"{needed // 60}m", f"{why}, and shorter jobs tend to start sooner."


def _remarks(report: PoolReport, observed: Observations) -> list[str]:
    lines = []
    if report.repeated_core_hours > _OFTEN_REPEATED * report.core_hours:
        repeated = text.percent(report.repeated_core_hours, report.core_hours)
        by_cause = observed.repeated_seconds
        cause = max(by_cause, key=by_cause.__getitem__, default=Waste.RELEASED)
        lines.append(f"{repeated} of the time went on work that was done twice: {cause.value}.")
    if observed.cores_granted and observed.threads:
        granted = observed.cores_granted
        line = f"Jobs were granted {granted} cores on each node, and are billed for all."
        # Twice as many are often the second threads of each core, and would double again.
        if granted > 2 * observed.processes * observed.threads:
            line += f" Use them with cores={granted}, and memory to match."
        lines.append(line)
    if report.core_hours < _NOTICEABLE:
        return lines
    if report.idle_core_hours > _MOSTLY_IDLE * report.core_hours and not observed.cores_granted:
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
    return lines
