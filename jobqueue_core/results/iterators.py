"""Has a result that is an iterator made again, once a task that had begun to read it is cut short.

Dask's bags pass iterators from task to task. A copy of one that is half read has only the rest, so
the task's next run would give a wrong value, and no error.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

from dask.typing import Key
from distributed import SchedulerPlugin
from distributed.scheduler import TaskState

from jobqueue_core.dask_features import Feature
from jobqueue_core.results.in_workers.plugin import BEGINS_TO_READ
from jobqueue_core.results.parking import cannot_be_made_again
from jobqueue_core.tasks import walk

REMAKING_ITERATORS = Feature(
    "a bag may lose elements when a job leaves",
    {"scheduler:_transition": "Patched, to release an iterator together with its reader."},
)


class Iterators(SchedulerPlugin):
    """Hears from the workers which are being read. They never park those."""

    def __init__(self, scheduler: Any, *, may_patch: bool) -> None:
        self._scheduler = scheduler
        self._begun: WeakSet[TaskState] = WeakSet()
        self._is_installed = False
        if may_patch:
            scheduler.add_plugin(self, name="jobqueue-iterators")

    def is_begun(self, ts: TaskState) -> bool:
        """Never one that cannot be made again: what is left of it is all that there is."""
        return ts in self._begun and not cannot_be_made_again(ts)

    def log_event(self, topic: str, msg: Any) -> None:
        ts = self._scheduler.tasks.get(msg["key"]) if topic == BEGINS_TO_READ else None
        if ts:
            self._begun.add(ts)
            if not self._is_installed:  # Most clusters never need it, and it runs very often.
                self._is_installed = True
                self._install(self._scheduler)

    def _install(self, scheduler: Any) -> None:
        usual = scheduler._transition

        def transition(key: Key, finish: str, stimulus_id: str, **details: Any) -> Any:
            inputs = self._half_read(scheduler.tasks.get(key)) if finish == "released" else ()
            next_steps, *messages = usual(key, finish, stimulus_id, **details)
            for ts in inputs:  # Now, or its reader would be sent off again with a copy.
                self._begun.discard(ts)
                more_steps, *more_messages = usual(ts.key, "released", stimulus_id)
                next_steps = next_steps | more_steps
                messages = list(map(_joined, messages, more_messages))
            return next_steps, *messages

        scheduler._transition = transition

    def _half_read(self, reader: TaskState | None) -> list[TaskState]:
        if reader is None or reader.state != "processing":
            return []

        def begun_inputs(ts: TaskState) -> list[TaskState]:
            return [
                each for each in ts.dependencies if each.state == "memory" and self.is_begun(each)
            ]

        return list(walk(begun_inputs(reader), begun_inputs))  # One may only wrap another.


def _joined(one: dict[str, list[Any]], other: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Messages by their recipients."""
    return {name: [*one.get(name, ()), *other.get(name, ())] for name in one | other}
