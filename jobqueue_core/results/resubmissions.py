"""Keeps what we hold in reserve from being taken for something that a client gives anew.

We keep some results that Dask would have released, in case their products are lost. But a task that
is submitted again may read a file that has changed, and a name that is scattered again may have a
new value. Without us, the client would get the new one. So we let go of the old one first.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState

from jobqueue_core.dask_features import Feature
from jobqueue_core.results.in_workers.scattering import COUNTED, UNUSED
from jobqueue_core.results.insurance import is_published
from jobqueue_core.results.parking import Parking
from jobqueue_core.results.sources import Sources
from jobqueue_core.tasks import walk

RESUBMITTING = Feature(
    "a task that is submitted again soon after its release may give its earlier result",
    {
        "scheduler:_create_taskstate_from_graph": "Patched, to see a graph before Dask takes it.",
        "scheduler:stream_handlers.release-worker-data": "Patched, since it can be out of date.",
    },
)

# A name that Dask has made up never stands for two values.
_MADE_UP = re.compile(r".*-[0-9a-f]{32}")


class Resubmissions:
    """A dataset that has not finished keeps its results, so that the user can correct it."""

    def __init__(self, scheduler: Any, parking: Parking, sources: Sources | None) -> None:
        self._scheduler, self._parking, self._sources = scheduler, parking, sources
        take_graph = scheduler._create_taskstate_from_graph

        def create_taskstate_from_graph(**graph: Any) -> Any:
            self._before_graph(graph["keys"], graph["dsk"])
            return take_graph(**graph)

        scheduler._create_taskstate_from_graph = create_taskstate_from_graph
        if sources:
            self._follow_scatters(scheduler, sources)

    def _before_graph(self, wanted: Collection[Key], graph: Mapping[Key, Any]) -> None:
        tasks = self._scheduler.tasks
        known = (tasks[key] for key in graph.keys() & tasks.keys())
        if not (reserved := set(filter(self._is_in_reserve, known))):
            return
        after = set(walk(reserved, lambda ts: ts.dependents))
        datasets = (ts for ts in after if ts.state != "memory" and is_published(ts))
        reserved.difference_update(walk(datasets, lambda ts: ts.dependencies & after))

        def inputs_if_it_is_to_run(key: Key) -> Iterable[Key]:
            ts = tasks.get(key)
            is_released = ts and ts.state == "released" and key not in self._parking.retained
            is_to_run = key in graph and (not ts or is_released or ts in reserved)
            return graph[key].dependencies if is_to_run else ()

        needed = [ts for key in walk(wanted, inputs_if_it_is_to_run) if (ts := tasks.get(key))]
        needed = [ts for ts in needed if ts in reserved]
        if self._sources:
            self._sources.let_go(filter(self._sources.holds_alone, needed))
        for ts in needed:
            self._parking.forget(ts.key)

    def _is_in_reserve(self, ts: TaskState) -> bool:
        is_held = bool(self._sources and self._sources.holds_alone(ts))
        return is_held or ts.key in self._parking.retained

    def _follow_scatters(self, scheduler: Any, sources: Sources) -> None:
        """``in_workers/scattering.py`` has the other half."""
        update, released = scheduler.update_data, scheduler.stream_handlers["release-worker-data"]

        def update_data(**scattered: Any) -> None:
            who_has = scattered["who_has"]
            named = (key for key in who_has if not _MADE_UP.fullmatch(str(key)))
            sources.let_go(
                filter(sources.holds_alone, filter(None, map(scheduler.tasks.get, named)))
            )
            keys_on: dict[str, list[Key]] = {}
            for key, addresses in who_has.items():
                for address in addresses:
                    keys_on.setdefault(scheduler.coerce_address(address), []).append(key)
            for address in keys_on.keys() & scheduler.workers.keys():
                scheduler.worker_send(address, {"op": COUNTED, "keys": keys_on[address]})
            update(**scattered)

        def release_worker_data(**news: Any) -> None:
            # Dask has long stopped counting that copy. It would take this for the new one.
            if not news["stimulus_id"].startswith(UNUSED):
                released(**news)

        scheduler.update_data = scheduler.handlers["update_data"] = update_data
        scheduler.stream_handlers["release-worker-data"] = release_worker_data
