"""The report's figures for each kind of task, and what to ask for it next time."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from jobqueue_core.costs.report import TaskReport
from jobqueue_core.tasks import Outgrown
from jobqueue_core.views import text

# A program may give each task a name of its own.
_MOST_KINDS, _OTHERS = 100, "(others)"
_HEADROOM = 1.25
_MEMORY_STEP = 10**8
# Below these bytes and seconds, any worker and any walltime will do.
_SMALL, _SHORT = 2**28, 600


@dataclass
class Kind:
    """The totals of the tasks that share a name, as the dashboard shows it."""

    runs: int = 0
    repeats: int = 0
    failures: int = 0
    seconds: float = 0
    longest_seconds: float = 0
    peak_memory: int = 0
    moves: Counter[str] = field(default_factory=Counter)
    exceeded: dict[str, float] = field(default_factory=dict)
    """The largest memory and walltime that were too little."""
    found_no_pool: set[str] = field(default_factory=set)

    def ran(self, seconds: float) -> None:
        self.runs += 1
        self.seconds += seconds
        self.longest_seconds = max(self.longest_seconds, seconds)

    def outgrew(self, outgrown: Outgrown) -> None:
        what = outgrown.what
        if math.isfinite(outgrown.limit):
            self.exceeded[what] = max(self.exceeded.get(what, 0), outgrown.limit)
        if outgrown.has_moved:
            self.moves[what] += 1
        else:
            self.found_no_pool.add(what)

    def advice(self) -> list[str]:
        lines = []
        if limit := self.exceeded.get("memory") if "memory" in self.found_no_pool else None:
            lines.append(f"a pool whose workers have more than {text.size(int(limit))}")
        elif (peak := max(self.peak_memory, self.exceeded.get("memory", 0))) >= _SMALL:
            gigabytes = math.ceil(_HEADROOM * peak / _MEMORY_STEP) * _MEMORY_STEP / 1e9
            lines.append(f'resources={{"MEMORY": {gigabytes:g}e9}}{self._for_some("memory")}')
        if limit := self.exceeded.get("walltime") if "walltime" in self.found_no_pool else None:
            lines.append(f"a pool with a walltime of more than {text.duration(limit)}")
        elif self.moves["walltime"] or self.longest_seconds >= _SHORT:
            minutes = math.ceil(_HEADROOM * self.longest_seconds / 60)
            lines.append(f'walltime="{minutes}m" or more{self._for_some("walltime")}')
        return lines

    def _for_some(self, what: str) -> str:
        return f", for the {self.moves[what]} that had to move" if self.moves[what] else ""


class Kinds(dict[str, Kind]):
    """By name."""

    def __missing__(self, name: str) -> Kind:
        return self.setdefault(name if len(self) < _MOST_KINDS else _OTHERS, Kind())

    def always_moved_for(self) -> set[str]:
        kinds = list(self.values())
        moved = {what for kind in kinds for what in +kind.moves}
        return moved.difference(*(kind.found_no_pool for kind in kinds))

    def reports(self) -> dict[str, TaskReport]:
        """The most troubled first, and then those that took the most time."""
        kinds = sorted(self.items(), key=lambda each: (-each[1].failures, -each[1].seconds))
        return {
            name: TaskReport(
                runs=kind.runs,
                repeats=kind.repeats,
                failures=kind.failures,
                seconds=kind.seconds,
                longest_seconds=kind.longest_seconds,
                peak_memory=kind.peak_memory or None,
                advice=tuple(kind.advice()),
            )
            for name, kind in kinds
            if kind.runs or kind.failures
        }
