"""What has been learned of single tasks, and of whole kinds, from runs that did not finish."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState

from jobqueue_core.tasks.needs import NOTHING, Alone, Needs, Offer, at_once
from jobqueue_core.tasks.offers import Offers

# Once this many of a kind have moved, and more than have finished where they were, the rest follow.
_MOVES_FOR_A_KIND = 3
_MOVED_FOR = ("memory", "walltime")


class Outgrown(NamedTuple):
    """A task was too much for a pool."""

    kind: str
    what: Literal["memory", "walltime"]
    limit: float
    """In bytes or seconds."""
    has_moved: bool


@dataclass
class History:
    """Of one task."""

    needs: Needs
    """Only the learned part."""
    guessed: set[str] = field(default_factory=set)
    """Which of ``memory`` and ``walltime`` it only has from its kind."""
    deaths: int = 0
    crowd: _Crowd | None = None


@dataclass(eq=False)
class _Crowd:
    """Tasks that ran out of memory together. If each then fits alone, they were too many."""

    untried: set[TaskState]
    kinds: set[str]
    memory_each: int


@dataclass
class _Kind:
    """One of Dask's groups of tasks, for as long as it has any."""

    needs: Needs = NOTHING
    moves: dict[str, list[float]] = field(default_factory=dict)
    """What those that have moved beyond these needs have moved to."""


class Lessons(SchedulerPlugin):
    """Gives the `Needs` of any task."""

    def __init__(self, scheduler: Scheduler, offers: Offers) -> None:
        self._scheduler, self._offers = scheduler, offers
        self._tasks: dict[TaskState, History] = {}
        self._kinds: dict[str, _Kind] = {}
        self._untroubled: Counter[str] = Counter()
        """By kind, the tasks that finished at their first run, since the kind last moved."""
        self._in_use: list[Offer] = []
        self.is_tied: Callable[[TaskState], bool] = lambda ts: False
        """Whether a shuffle keeps it on one worker, whatever it needs."""
        self.listeners: list[Callable[[TaskState | None], None]] = []
        """Each hears of a task whose needs have changed. None stands for many."""
        scheduler.add_plugin(self, name="jobqueue-lessons")

    def learned(self, ts: TaskState) -> Needs:
        if history := self._tasks.get(ts):
            return history.needs
        kind = self._kinds.get(ts.group.name) if self._kinds else None
        if not kind or kind.needs == NOTHING:
            return NOTHING
        # What others of its kind needed must not leave a task that has never run with no pool.
        needs = _with_declared(ts, kind.needs)
        can_move = not needs.places and any(at_once(needs, offer) for offer in self._in_use)
        return kind.needs if can_move else Needs(share=kind.needs.share)

    def needs_of(self, ts: TaskState) -> Needs:
        return _with_declared(ts, self.learned(ts))

    def history(self, ts: TaskState) -> History:
        if ts not in self._tasks:
            needs = self.learned(ts)
            self._tasks[ts] = History(needs, {what for what in _MOVED_FOR if getattr(needs, what)})
        return self._tasks[ts]

    def proven(self, ts: TaskState) -> Needs:
        """Its needs, without those that it only has from its kind."""
        unproven: dict[str, Any] = dict.fromkeys(self.history(ts).guessed, 0)
        return self.needs_of(ts)._replace(**unproven)

    def learn(self, ts: TaskState, needs: Needs) -> None:
        self.history(ts).needs = needs.learned
        self._tell(ts)

    def forget(self, ts: TaskState) -> None:
        self._tasks.pop(ts, None)

    def crowded(self, tasks: Collection[TaskState], running: int, limit: float) -> None:
        """``running`` of these took more than ``limit`` together. Next time, half as many run."""
        if running > 1 and math.isfinite(limit):
            crowd = _Crowd(set(tasks), {ts.group.name for ts in tasks}, int(limit / (running // 2)))
            for ts in tasks:
                self.history(ts).crowd = crowd

    def moved(self, ts: TaskState, what: Literal["memory", "walltime"]) -> None:
        history, name = self.history(ts), ts.group.name
        history.crowd = None  # So the others of it are never all cleared.
        kind = self._kinds.setdefault(name, _Kind())
        history.guessed.discard(what)
        if (amount := getattr(history.needs, what)) > getattr(kind.needs, what):
            (moves := kind.moves.setdefault(what, [])).append(amount)
            if len(moves) >= max(_MOVES_FOR_A_KIND, self._untroubled[name] + 1):
                del kind.moves[what], self._untroubled[name]
                self._learn_of_kind(name, what, min(moves))

    def of_task_itself(self, ts: TaskState) -> Needs | None:
        """None if it only follows its kind."""
        return history.needs if (history := self._tasks.get(ts)) else None

    def of_kinds(self) -> dict[str, Needs]:
        return {name: kind.needs for name, kind in self._kinds.items() if kind.needs != NOTHING}

    def go_on_from(self, tasks: Mapping[Key, Needs], kinds: Mapping[str, Needs]) -> None:
        """Another Dask scheduler learned these. The user may since have changed the pools."""
        self._in_use = offers = self._offers.in_use()

        def has_a_pool(needs: Needs) -> bool:
            known = (offer for offer in offers if math.isfinite(offer.memory) or not needs.memory)
            return any(at_once(needs, offer) for offer in known)

        self._kinds |= {name: _Kind(needs) for name, needs in kinds.items() if has_a_pool(needs)}
        for key, needs in tasks.items():
            if (ts := self._scheduler.tasks.get(key)) and has_a_pool(_with_declared(ts, needs)):
                self._tasks[ts] = History(needs)
        if tasks or kinds:
            self._tell(None)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "memory" and start == "processing":
            ts = self._scheduler.tasks[key]
            if history := self._tasks.get(ts):
                self._finished(ts, history)
            else:
                self._untroubled[ts.group.name] += 1
        elif self._tasks and finish in ("erred", "forgotten"):  # A retry starts afresh.
            self.forget(self._scheduler.tasks[key])

    def review(self) -> None:
        groups = self._scheduler.task_groups
        for table in (self._kinds, self._untroubled):
            for name in table.keys() - groups.keys():
                del table[name]
        if self._kinds:
            self._look_at_pools()

    def _look_at_pools(self) -> None:
        """The user may have scaled to nothing the pool that a kind has moved to."""
        before, self._in_use = self._in_use, self._offers.in_use()
        if before != self._in_use and self.of_kinds():
            self._tell(None)

    def _finished(self, ts: TaskState, history: History) -> None:
        """Should its result be lost, it still needs as large a pool."""
        history.deaths, history.needs = 0, history.needs._replace(alone=Alone.NO, seconds=0)
        if crowd := history.crowd:
            history.crowd = None
            crowd.untried.discard(ts)
            for name in () if crowd.untried else crowd.kinds:
                self._learn_of_kind(name, "share", crowd.memory_each)

    def _learn_of_kind(self, name: str, what: str, amount: Any) -> None:
        kind = self._kinds.setdefault(name, _Kind())
        if amount > getattr(kind.needs, what):
            kind.needs = kind.needs._replace(**{what: amount})
            self._in_use = self._offers.in_use()
            self._tell(None)

    def _tell(self, ts: TaskState | None) -> None:
        for listener in self.listeners:
            listener(ts)


def _with_declared(ts: TaskState, needs: Needs) -> Needs:
    if ts.resource_restrictions:
        amounts = ((str(name), _amount(n)) for name, n in ts.resource_restrictions.items())
        needs = needs._replace(resources=tuple(sorted(amounts)))
    if (ts.worker_restrictions or ts.host_restrictions) and not ts.loose_restrictions:
        places = {*(ts.worker_restrictions or ()), *(ts.host_restrictions or ())}
        needs = needs._replace(places=frozenset(places))
    return needs


def _amount(value: object) -> float:
    """No worker has enough of what is not a number."""
    return float(value) if isinstance(value, numbers.Real) and value == value else math.inf
