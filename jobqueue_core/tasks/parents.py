"""Tasks that start tasks, as with ``worker_client()``.

When a parent's worker goes, so does its client, and Dask would release all that the children have
done. They are kept instead, so that the parent's next run finds them finished.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import ClientState, TaskState, WorkerState

from jobqueue_core.tasks.walking import walk

KEEPER = "jobqueue-children-of-"


@dataclass
class _Run:
    """A parent's latest. Dask cannot tell apart the children of the parents on one worker."""

    client: str
    run_id: int | None
    found: set[Key] = field(default_factory=set)
    """The children of earlier runs that it has asked for again, and that had finished."""
    has_failed_child: bool = False


class Parents(SchedulerPlugin):
    """Knows a parent from its first child until it has finished."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._runs: dict[TaskState, _Run] = {}
        self._kept_for: dict[str, set[TaskState]] = {}
        """For each keeper, its parents that have yet to finish. Those of a worker share one."""
        self._install(scheduler)

    def is_parent(self, ts: TaskState) -> bool:
        return ts in self._runs

    def waits(self, ts: TaskState) -> bool:
        """Whether it is a parent with children that have yet to finish."""
        if not (run := self._runs.get(ts)):
            return False
        clients = self._scheduler.clients
        client = clients.get(run.client) or clients.get(KEEPER + run.client)
        return bool(client and any(t.state not in ("memory", "erred") for t in client.wants_what))

    def await_any(self, tasks: Iterable[TaskState]) -> bool:
        """Whether one of them is a child of any parent, or such a child needs it."""
        clients = {run.client for run in self._runs.values()}
        waiting = walk(tasks, lambda ts: ts.waiters)
        return any(each.client_key in clients for ts in waiting for each in ts.who_wants or ())

    def has_failed_child(self, ts: TaskState) -> bool:
        return ts in self._runs and self._runs[ts].has_failed_child

    def children_found(self, ts: TaskState) -> int:
        """How many it has been spared by its earlier runs. Zero, if their keys are random."""
        return len(self._runs[ts].found) if ts in self._runs else 0

    def among(self, workers: Iterable[WorkerState]) -> bool:
        return any(not ws.processing.isdisjoint(self._runs) for ws in workers)

    def runs_no_other(self, ws: WorkerState) -> bool:
        return all(map(self.is_parent, ws.processing))

    @property
    def kinds(self) -> set[str]:
        return {ts.prefix.name for ts in self._runs}

    def finished_children(self, tasks: Iterable[TaskState]) -> dict[TaskState, set[Key]]:
        """For each parent among them."""
        finished: dict[TaskState, set[Key]] = {}
        for client, parents in self._by_client(tasks).items():
            keys = {each.key for each in client.wants_what if each.who_has}
            finished |= dict.fromkeys(parents, keys)
        return finished

    def keep_children(self, tasks: Iterable[TaskState]) -> None:
        """Call it before their worker goes."""
        for client, parents in self._by_client(tasks).items():
            keeper = KEEPER + client.client_key
            self._kept_for.setdefault(keeper, set()).update(parents)
            self._scheduler.client_desires_keys([each.key for each in client.wants_what], keeper)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if self._runs and finish in ("memory", "erred", "forgotten"):
            ts = self._scheduler.tasks[key]
            if finish == "erred" and ts.who_wants:
                clients = {each.client_key for each in ts.who_wants}
                for run in self._runs.values():
                    run.has_failed_child |= run.client in clients
            for keeper in list(self._kept_for) if self._runs.pop(ts, None) else ():
                self._kept_for[keeper].discard(ts)
                if not self._kept_for[keeper]:  # Not in the middle of Dask's transitions.
                    del self._kept_for[keeper]
                    self._scheduler.loop.add_callback(self._scheduler.remove_client, keeper)

    def _by_client(self, tasks: Iterable[TaskState]) -> dict[ClientState, list[TaskState]]:
        parents = defaultdict(list)
        for ts in filter(self.is_parent, tasks):
            if client := self._scheduler.clients.get(self._runs[ts].client):
                parents[client].append(ts)
        return parents

    def _note_children(self, parent: TaskState, client: str, keys: Iterable[Key]) -> None:
        run = self._runs.get(parent)
        if not run or run.run_id != parent.run_id:
            run = self._runs[parent] = _Run(client, parent.run_id)
        run.client = client
        for ts in filter(None, map(self._scheduler.tasks.get, keys)) if self._kept_for else ():
            if ts.who_has and any(each.client_key in self._kept_for for each in ts.who_wants or ()):
                run.found.add(ts.key)

    def _install(self, scheduler: Any) -> None:
        update_graph, remove_client = (
            scheduler.stream_handlers["update-graph"],
            scheduler.remove_client,
        )

        async def note_parent(**message: Any) -> None:
            ts = scheduler.tasks.get(message.get("submitting_task"))
            if not (ts and ts.state == "processing"):
                return await update_graph(**message)  # type: ignore[no-any-return]
            self._note_children(ts, message["client"], message["keys"])
            await update_graph(**message)
            # They are this run's now. If it releases one and asks again, that must run again.
            for keeper in self._kept_for.keys() & scheduler.clients.keys():
                scheduler.client_releases_keys(message["keys"], keeper)

        def keep_then_remove(client: str, stimulus_id: str | None = None) -> None:
            self.keep_children([ts for ts, run in self._runs.items() if run.client == client])
            remove_client(client, stimulus_id)

        scheduler.stream_handlers["update-graph"] = note_parent
        scheduler.remove_client = scheduler.stream_handlers["close-client"] = keep_then_remove
        scheduler.add_plugin(self, name="jobqueue-parents")
