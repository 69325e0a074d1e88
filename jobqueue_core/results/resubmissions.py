"""Keeps what we hold in reserve from being taken for something that a client gives anew.

We keep some results that Dask would have released, in case their products are lost. But a task that
is submitted again may read a file that has changed, and a name that is scattered again may have a
new value. Without us, the client would get the new one. So we let go of the old one first.

A dataset that has not finished keeps its reserve, so that the user can resume or correct it.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState

from jobqueue_core.dask_features import Feature
from jobqueue_core.errors import abbreviated
from jobqueue_core.results.in_workers.scattering import COUNTED, MARK, UNUSED
from jobqueue_core.results.insurance import is_published
from jobqueue_core.results.parking import Parking, cannot_be_made_again, free_on_worker
from jobqueue_core.results.sources import Sources
from jobqueue_core.tasks import stimulus, walk

RESUBMITTING = Feature(
    "a task that is submitted again soon after its release may give its earlier result",
    {
        "scheduler:_create_taskstate_from_graph": "Patched, to see a graph before Dask takes it.",
        "scheduler:stream_handlers.release-worker-data": "Patched, since it can be out of date.",
        "scheduler:gather_on_worker": "Patched, so that a broadcast finds no old copy.",
    },
)

# Dask puts a hash or a UUID in the keys that it makes up. Those never have two meanings.
_MADE_UP = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class ResubmittedTasks:
    """Looks at each graph before Dask takes it."""

    def __init__(self, scheduler: Any, parking: Parking, sources: Sources | None) -> None:
        self._scheduler, self._parking, self._sources = scheduler, parking, sources
        take_graph = scheduler._create_taskstate_from_graph

        def create_taskstate_from_graph(**graph: Any) -> Any:
            self._before_graph(graph["keys"], graph["dsk"])
            return take_graph(**graph)

        scheduler._create_taskstate_from_graph = create_taskstate_from_graph

    def _before_graph(self, wanted: Collection[Key], graph: Mapping[Key, Any]) -> None:
        tasks, retained = self._scheduler.tasks, self._parking.retained
        known = [tasks[key] for key in graph.keys() & tasks.keys()]
        # Dask would have forgotten these with their source, and would take their new definitions.
        renamed = _made_from_sources(ts for ts in known if _is_released(ts) and _is_named(ts.key))
        old = renamed | {ts for ts in known if ts.key in retained or self._is_held(ts)}
        if not (old := old - _behind_unfinished_datasets(old)):
            return

        def inputs_if_it_is_to_run(key: Key) -> Iterable[Key]:
            ts = tasks.get(key)
            is_to_run = not ts or ts in old or (_is_released(ts) and key not in retained)
            return graph[key].dependencies if is_to_run and key in graph else ()

        old.intersection_update(map(tasks.get, walk(wanted, inputs_if_it_is_to_run)))
        if self._sources:
            self._sources.let_go(filter(self._is_held, old))
        for ts in old:
            self._parking.forget(ts.key)
            if ts in renamed and _is_released(ts):
                ts.has_lost_dependencies = True
                self._scheduler.transitions({ts.key: "forgotten"}, stimulus())

    def _is_held(self, ts: TaskState) -> bool:
        return bool(self._sources and self._sources.holds_alone(ts) and not ts.waiters)


class RescatteredValues:
    """Looks at each scatter before Dask counts it. ``in_workers/scattering.py`` has the rest."""

    def __init__(self, scheduler: Any, sources: Sources, warn: Callable[[str], None]) -> None:
        self._scheduler, self._sources, self._warn = scheduler, sources, warn
        update, copy = scheduler.update_data, scheduler.gather_on_worker
        released = scheduler.stream_handlers["release-worker-data"]

        def update_data(**scattered: Any) -> None:
            self._before_scatter(scattered["who_has"])
            update(**scattered)

        async def gather_on_worker(address: str, who_has: dict[Key, Any]) -> Any:
            if any(ts and not ts.run_spec for ts in map(scheduler.tasks.get, who_has)):
                await self._orders_have_arrived(address)
            return await copy(address, who_has)

        def release_worker_data(**news: Any) -> None:
            # Dask has long stopped counting that copy. It would take this for the new one.
            if not news["stimulus_id"].startswith(UNUSED):
                released(**news)

        scheduler.update_data = scheduler.handlers["update_data"] = update_data
        scheduler.gather_on_worker = gather_on_worker
        scheduler.stream_handlers["release-worker-data"] = release_worker_data

    def _before_scatter(self, who_has: Mapping[Key, Collection[str]]) -> None:
        scheduler, sources = self._scheduler, self._sources
        known = [scheduler.tasks[key] for key in who_has.keys() & scheduler.tasks.keys()]
        named = {ts for ts in known if ts.state == "memory" and _is_named(ts.key)}
        old = set(filter(sources.holds_alone, named))
        for_datasets = _behind_unfinished_datasets(old)
        if in_use := [ts for ts in named if ts in for_datasets or (ts.waiters and ts not in old)]:
            self._warn(
                f"{abbreviated(in_use[0].key)} is scattered again while unfinished work rests on "
                "it. If the value has changed, that work may get either one: use a new name."
            )
        # A lost product that waits for one is cancelled. It must not be made from the new value.
        sources.let_go(old - for_datasets, even_if_awaited=True)
        for ts in known:
            if sources.holds_alone(ts) and not ts.waiters:
                for ws in (ts.who_has or set()) & set(scheduler.workers.values()):
                    if ws.address not in who_has[ts.key]:
                        scheduler.remove_replica(ts, ws)
                        free_on_worker(scheduler, ws, ts.key)
        keys_on: dict[str, list[Key]] = {}
        for key, addresses in who_has.items():
            for address in addresses:
                keys_on.setdefault(scheduler.coerce_address(address), []).append(key)
        for address in keys_on.keys() & scheduler.workers.keys():
            scheduler.worker_send(address, {"op": COUNTED, "keys": keys_on[address]})

    async def _orders_have_arrived(self, address: str) -> None:
        """A call can overtake them, and a worker fetches no value that it still has."""
        if address in self._scheduler.workers:
            self._scheduler.worker_send(address, {"op": MARK, "mark": (mark := stimulus())})
            with contextlib.suppress(OSError):  # Dask's own call then finds that it has gone.
                await self._scheduler.rpc(address).jobqueue_await_mark(mark=mark)


def _is_named(key: Key) -> bool:
    return not _MADE_UP.search(str(key))


def _is_released(ts: TaskState) -> bool:
    return ts.state == "released"


def _made_from_sources(tasks: Iterable[TaskState]) -> set[TaskState]:
    """Those that rest, through released tasks only, on a value that cannot be made again."""
    asked = set(tasks)
    before = set(walk(asked, lambda ts: ts.dependencies if _is_released(ts) else ()))
    sources = [ts for ts in before if cannot_be_made_again(ts)]
    released = set(filter(_is_released, before))
    return asked.intersection(walk(sources, lambda ts: ts.dependents & released))


def _behind_unfinished_datasets(tasks: set[TaskState]) -> set[TaskState]:
    after = set(walk(tasks, lambda ts: ts.dependents))
    datasets = (ts for ts in after if ts.state != "memory" and is_published(ts))
    return tasks.intersection(walk(datasets, lambda ts: ts.dependencies & after))
