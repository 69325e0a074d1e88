"""Finds out why a worker died, and puts that into words."""

from __future__ import annotations

from typing import NamedTuple

import distributed
from dask.utils import format_bytes
from distributed.scheduler import WorkerState

from jobqueue_core.batch.explain import Evidence
from jobqueue_core.on_nodes import SAME_ENVIRONMENT, differences_in

_NANNY_KILLS = "worker-restart-memory"


class KilledWorker(distributed.KilledWorker):
    """Dask's error, with the cause in its message."""

    cause = ""

    def __str__(self) -> str:
        return f"Task {self.task!r} was given up, since its workers died. {self.cause}"


class Death(NamedTuple):
    """What is known of one."""

    words: str = ""
    """They follow "The last worker", and are empty if the cause is not known."""
    of_memory: bool = False
    with_its_job: bool = True
    """False if the worker was singled out, and the others of its job had no part in it."""
    is_certain: bool = True

    def error(self, key: object, ws: WorkerState, allowed: int, advice: str = "") -> Exception:
        details = key, ws.clean(), allowed
        if not self.words:
            return distributed.KilledWorker(*details)  # type: ignore[arg-type]
        error = KilledWorker(*details)  # type: ignore[arg-type]
        error.cause = f"The last {self.words}. {advice}".strip()
        return error


def death_of(scheduler: distributed.Scheduler, ws: WorkerState, evidence: Evidence) -> Death:
    limit = format_bytes(ws.memory_limit or 0)
    for _, kill in scheduler.get_events(_NANNY_KILLS):
        if (kill["worker"], kill["pid"]) == (ws.address, ws.pid):
            words = f"reached {format_bytes(kill['rss'])}, with a memory limit of {limit}"
            return Death(words, of_memory=True, with_its_job=False)
    reached = f"It had {limit}, and was last seen with {format_bytes(ws.metrics.get('memory', 0))}"
    if evidence.out_of_memory:
        words = f"was killed for exceeding its job's memory ({evidence.out_of_memory}). {reached}"
        return Death(words, of_memory=True)
    if ws.pid in evidence.killed and not _was_restarted(scheduler, ws):
        words = "was killed by SIGKILL, which is how a node ends a process that exceeds its job's"
        return Death(
            f"{words} memory. {reached}", of_memory=True, with_its_job=False, is_certain=False
        )
    if different := differences_in(ws.versions):
        return Death(f"had {different}, which is a likely cause. {SAME_ENVIRONMENT.rstrip('.')}")
    return Death()


def is_restarted_by_user(scheduler: distributed.Scheduler, ws: WorkerState) -> bool:
    events = (event for _, event in scheduler.get_events(ws.address) if isinstance(event, dict))
    return any(str(event.get("reason")).startswith("client-restart") for event in events)


def _was_restarted(scheduler: distributed.Scheduler, ws: WorkerState) -> bool:
    """Its nanny kills one that Dask restarts, as after ``worker-ttl``, if it does not exit."""
    events = (event for _, event in scheduler.get_events("all") if isinstance(event, dict))
    return any(e.get("action") == "restart-workers" and ws.address in e["workers"] for e in events)
