"""Tells the user of results that were lost: how much, why, and what to set."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from jobqueue_core.results.iterators import Iterators
from jobqueue_core.results.parking import cannot_be_made_again
from jobqueue_core.tasks import Death, Tasks

# Seconds to wait for the other workers of a job, and for the other jobs that leave with it.
_GATHERED_FOR = 2
# Seconds after a warning for which more losses of that cause are only added up.
_QUIET_FOR = 600
_NO_NOTICE = (
    "their worker ended without notice. If the site ends jobs so, ask it for a warning signal, "
    "such as SIGUSR1, or for a grace time."
)


@dataclass
class _Tally:
    """What one cause has cost since the user was last told."""

    since: float
    computed: int = 0
    scattered: int = 0
    nbytes: int = 0

    def __str__(self) -> str:
        parts = []
        if self.computed:
            parts.append(f"{self.computed} that must be computed again")
        if self.scattered:
            parts.append(f"{self.scattered} scattered, which cannot be")
        return f"{format_bytes(self.nbytes)} of results ({', and '.join(parts)})"


class Losses(SchedulerPlugin):
    """Hears of each worker that took the last copy of a result with it."""

    def __init__(
        self, scheduler: Scheduler, tasks: Tasks, iterators: Iterators, warn: Callable[[str], None]
    ) -> None:
        self._scheduler, self._tasks, self._warn = scheduler, tasks, warn
        self._iterators = iterators
        self._tallies: dict[str, _Tally] = {}
        self._warned_at: dict[str, float] = {}
        self._expected: dict[str, str] = {}
        self._unexplained: dict[str, list[TaskState]] = {}
        tasks.on_death(self._explained)
        scheduler.add_plugin(self, name="jobqueue-losses")

    def expect(self, address: str, why: str) -> None:
        """This worker is about to go. With no ``why``, nobody wants its results."""
        self._expected[address] = why

    def add(self, lost: Collection[TaskState], why: str) -> None:
        """``why`` follows the word "because"."""
        if lost and why:
            tally = self._tallies.setdefault(why, _Tally(time.monotonic()))
            scattered = sum(map(cannot_be_made_again, lost))
            tally.computed += len(lost) - scattered
            tally.scattered += scattered
            tally.nbytes += sum(ts.get_nbytes() for ts in lost)

    def log_event(self, topic: str, msg: Any) -> None:
        action = isinstance(msg, dict) and msg.get("action")
        if action == "closing-worker" and str(msg.get("reason")).startswith("client-restart"):
            self.expect(topic, "their worker was restarted.")
        elif topic == "all" and action == "remove-worker":
            keys = [*msg.get("lost-computed-tasks", ()), *msg.get("lost-scattered-tasks", ())]
            address, lost = msg.get("worker", ""), [self._scheduler.tasks[key] for key in keys]
            lost = [ts for ts in lost if not self._iterators.is_begun(ts)]
            if address not in self._expected and self._tasks.is_in_doubt(address):
                self._unexplained[address] = lost
            else:
                self.add(lost, self._expected.pop(address, _NO_NOTICE))

    def _explained(self, ws: WorkerState, death: Death) -> None:
        why = _NO_NOTICE if death.with_its_job else "their worker crashed. Its job's log says why."
        why = "their worker ran out of memory." if death.of_memory else why
        self.add(self._unexplained.pop(ws.address, ()), why)

    def report(self) -> None:
        now = time.monotonic()
        for why, tally in list(self._tallies.items()):
            quiet_until = self._warned_at.get(why, -math.inf) + _QUIET_FOR
            if now >= max(tally.since + _GATHERED_FOR, quiet_until):
                del self._tallies[why]
                self._warned_at[why] = now
                self._warn(f"Lost {tally}, because {why}")


def is_not_about_a_loss(record: logging.LogRecord) -> bool:
    """Dask's own message would say it again for each worker, with every key."""
    return "caused the cluster to lose" not in str(record.msg)
