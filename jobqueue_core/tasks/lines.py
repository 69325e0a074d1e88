"""The tasks that wait for a suitable worker, sorted so that nobody has to visit them all."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from distributed.scheduler import TaskState

from jobqueue_core.tasks.lessons import Lessons
from jobqueue_core.tasks.needs import Needs, at_once
from jobqueue_core.tasks.offers import Offers

if TYPE_CHECKING:
    from distributed.collections import HeapSet


@dataclass(eq=False)
class Line:
    """Tasks of which each pool can run equally many at once, by priority."""

    key: Hashable
    tasks: HeapSet[TaskState]
    has_workers: bool = False
    """Whether, at the last look, a running worker could have run them."""
    stuck_since: float | None = None
    """Set while neither a worker nor a pool in use could."""
    in_doubt_since: float | None = None


class Lines:
    """Holds every task that Dask has in the state ``no-worker``."""

    def __init__(self, lessons: Lessons, offers: Offers) -> None:
        self._lessons, self._offers = lessons, offers
        self._lines: dict[Hashable, Line] = {}
        self._line_of: dict[TaskState, Line] = {}

    def __iter__(self) -> Iterator[Line]:
        return iter(list(self._lines.values()))

    def __bool__(self) -> bool:
        return bool(self._lines)

    def needs_of(self, line: Line) -> Needs:
        """Those of its first task."""
        return self._lessons.needs_of(line.tasks.peek())

    def length_with(self, ts: TaskState) -> int:
        line = self._line_of.get(ts)
        return len(line.tasks) if line else 0

    def has_line_for(self, needs: Needs) -> bool:
        return self._key_of(needs) in self._lines

    def add(self, ts: TaskState) -> Line:
        from distributed.collections import HeapSet

        key = self._key_of(self._lessons.needs_of(ts))
        if (line := self._line_of.get(ts)) and line.key == key:
            return line
        self.discard(ts)
        if key not in self._lines:
            self._lines[key] = Line(key, HeapSet(key=operator.attrgetter("priority")))
        line = self._line_of[ts] = self._lines[key]
        line.tasks.add(ts)
        return line

    def discard(self, ts: TaskState) -> None:
        if line := self._line_of.pop(ts, None):
            line.tasks.discard(ts)
            if not line.tasks:
                del self._lines[line.key]

    def _key_of(self, needs: Needs) -> Hashable:
        """Each task of a sweep may ask for another amount, yet there are only few lines."""
        if not (needs.resources or needs.memory or needs.seconds):
            return needs
        offers = map(self._offers.of_pool, self._offers.pools)
        fits = tuple(at_once(needs, offer) for offer in offers)
        # Workers that others have started, or that differ from their pool's, fit by size too.
        sizes = tuple((name, _magnitude(amount)) for name, amount in needs.resources)
        memory, seconds = _magnitude(needs.memory), _magnitude(needs.seconds)
        return needs._replace(resources=sizes, memory=memory, seconds=seconds), fits


def _magnitude(amount: float) -> int:
    return int(max(0, min(amount, 2**62))).bit_length()
