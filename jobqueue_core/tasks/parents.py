"""Tasks that start tasks, as with ``worker_client()``.

When a parent's worker goes, so does its client, and Dask would release all that the children have
done. They are kept instead, so that the parent's next run finds them finished.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import ClientState, TaskState, WorkerState

KEEPER = "jobqueue-children-of-"


class Parents(SchedulerPlugin):
    """Knows a parent from its first child until it has finished."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._client_of: dict[TaskState, str] = {}
        self._kept_for: dict[str, set[TaskState]] = {}
        """For each keeper, its parents that have yet to finish. Those of a worker share one."""
        self._install(scheduler)

    def is_parent(self, ts: TaskState) -> bool:
        return ts in self._client_of

    def among(self, workers: Iterable[WorkerState]) -> bool:
        return any(not ws.processing.isdisjoint(self._client_of) for ws in workers)

    def runs_no_other(self, ws: WorkerState) -> bool:
        return all(map(self.is_parent, ws.processing))

    @property
    def kinds(self) -> set[str]:
        return {ts.prefix.name for ts in self._client_of}

    def finished_children(self, tasks: Iterable[TaskState]) -> dict[TaskState, set[Key]]:
        """For each parent among them. Dask cannot tell apart the children of one worker's."""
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
        if self._client_of and finish in ("memory", "erred", "forgotten"):
            ts = self._scheduler.tasks[key]
            for keeper in list(self._kept_for) if self._client_of.pop(ts, None) else ():
                self._kept_for[keeper].discard(ts)
                if not self._kept_for[keeper]:  # Not in the middle of Dask's transitions.
                    del self._kept_for[keeper]
                    self._scheduler.loop.add_callback(self._scheduler.remove_client, keeper)

    def _by_client(self, tasks: Iterable[TaskState]) -> dict[ClientState, list[TaskState]]:
        parents = defaultdict(list)
        for ts in filter(self.is_parent, tasks):
            if client := self._scheduler.clients.get(self._client_of[ts]):
                parents[client].append(ts)
        return parents

    def _install(self, scheduler: Any) -> None:
        update_graph, remove_client = (
            scheduler.stream_handlers["update-graph"],
            scheduler.remove_client,
        )

        async def note_parent(**message: Any) -> None:
            ts = scheduler.tasks.get(message.get("submitting_task"))
            if ts and ts.state == "processing":
                self._client_of[ts] = message["client"]
            await update_graph(**message)

        def keep_then_remove(client: str, stimulus_id: str | None = None) -> None:
            self.keep_children([ts for ts, its in self._client_of.items() if its == client])
            remove_client(client, stimulus_id)

        scheduler.stream_handlers["update-graph"] = note_parent
        scheduler.remove_client = scheduler.stream_handlers["close-client"] = keep_then_remove
        scheduler.add_plugin(self, name="jobqueue-parents")
