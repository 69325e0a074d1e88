"""Bounds the records that a Dask scheduler would keep for ever, and quiets its notes on shuffles.

Dask keeps a span for every computation, and in it each group of tasks. On a cluster that is never
idle, one computation lasts for ever. Each kind of task has figures of its own, and a key such as
``run_17`` makes a new kind. Workers, clients and datasets leave records too when they go.
"""

from __future__ import annotations

import logging
import operator
import time
from typing import Any

from dask.utils import stringify

from jobqueue_core.dask_features import Feature
from jobqueue_core.results import PUBLISHED

HISTORIES = Feature(
    "the Dask scheduler grows with each computation and each worker",
    {
        "scheduler:computations": "Dask bounds these. As many spans are kept.",
        "scheduler:task_prefixes": "The kinds of task.",
        "scheduler:cumulative_worker_metrics": "It has entries for each kind.",
        "scheduler:_broker._topics": "The events. Dask empties a worker's an hour after it went.",
        "distributed.scheduler:TaskPrefix.state_counts": "How many tasks a kind has had.",
        "distributed.spans:Span._cumulative_worker_metrics": "It has entries for each kind.",
        "distributed.spans:SpansSchedulerExtension.heartbeat": "Patched, for spans that are gone.",
    },
)

_BETWEEN_REVIEWS = 10
# Of the groups that have no tasks left, and as many of such kinds.
_KEPT = 1000
# Dask logs these of every shuffle as warnings, although nothing is wrong.
_ROUTINE = ("Shuffle %s initialized by task", "Shuffle %s deactivated due to stimulus")

_stop = operator.attrgetter("stop")


def _is_news(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_ROUTINE)


class Histories:
    """Spans that the user has named are left alone."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._spans = scheduler, scheduler.extensions.get("spans")
        self._reviewed_at = time.monotonic()
        logging.getLogger("distributed.shuffle._scheduler_plugin").addFilter(_is_news)
        if spans := self._spans:
            heartbeat = spans.heartbeat
            spans.heartbeat = lambda ws, data: heartbeat(
                ws, {key: value for key, value in data.items() if key[1] in spans.spans}
            )

    def review(self) -> None:
        if time.monotonic() - self._reviewed_at < _BETWEEN_REVIEWS:
            return
        self._reviewed_at = time.monotonic()
        self._drop_topics()
        self._drop_clients_of_datasets()
        self._tidy_work_stealing()
        if self._spans and (kept := self._scheduler.computations.maxlen) is not None:
            self._drop_spans(max(1, kept))
        self._drop_groups()
        self._drop_kinds()

    @property
    def _unnamed_spans(self) -> list[Any]:
        return self._spans.spans_search_by_name.get(("default",), []) if self._spans else []

    def _drop_topics(self) -> None:
        """A client's subscriptions go with its own topic. Until then, it may connect again."""
        topics = self._scheduler._broker._topics
        gone = {name for name, t in topics.items() if t.count and not (t.events or t.subscribers)}
        for name in gone:
            del topics[name]
        gone -= self._scheduler.clients.keys()
        for topic in topics.values():
            topic.subscribers -= topic.subscribers & gone

    def _drop_clients_of_datasets(self) -> None:
        clients = self._scheduler.clients
        datasets = getattr(self._scheduler.extensions.get("publish"), "datasets", ())
        for name in clients.keys() - {PUBLISHED + str(stringify(each)) for each in datasets}:
            if name.startswith(PUBLISHED) and not clients[name].wants_what:
                del clients[name]

    def _tidy_work_stealing(self) -> None:
        stealing = self._scheduler.extensions.get("stealing")  # The user may have turned it off.
        for name in ("in_flight_occupancy", "in_flight_tasks"):
            table = getattr(stealing, name, {})
            for ws in [ws for ws, amount in table.items() if not amount]:
                del table[ws]
        # It holds tasks, with their arguments, until one of their kind succeeds.
        untimed = getattr(stealing, "unknown_durations", {})
        for kind, tasks in list(untimed.items()):
            tasks.difference_update([ts for ts in tasks if not ts.processing_on])
            if not tasks:
                del untimed[kind]

    def _drop_spans(self, kept: int) -> None:
        spans, unnamed = self._spans, self._unnamed_spans
        # A group that Dask still has may get more tasks, which then look for its span.
        in_use = {group.span_id for group in self._scheduler.task_groups.values()}
        if old := {s for s in unnamed[:-kept] if s.id not in in_use and not s.children}:
            for listing in (unnamed, spans.spans_search_by_tag["default"], spans.root_spans):
                listing[:] = [span for span in listing if span not in old]
            for span in old:
                del spans.spans[span.id]

    def _drop_groups(self) -> None:
        listings = [each.groups for each in (*self._scheduler.computations, *self._unnamed_spans)]
        ended = set().union(*listings).difference(self._scheduler.task_groups.values())
        old = set(sorted(ended, key=_stop)[:-_KEPT])
        # A span with no group cannot tell when it stopped, and raises an error in the dashboard.
        old.difference_update([max(each, key=_stop) for each in listings if each and each <= old])
        for listing in listings:
            listing -= listing & old
        for group in old:  # In an iteration, each refers to the one before.
            group.dependencies.clear()

    def _drop_kinds(self) -> None:
        """Those that have had the most tasks stay, since their durations are likely to be used."""
        kinds = self._scheduler.task_prefixes
        unused = [kind for kind in kinds.values() if not kind.groups]
        if len(unused) <= _KEPT:
            return
        for kind in sorted(unused, key=lambda kind: kind.state_counts.get("forgotten", 0))[:-_KEPT]:
            del kinds[kind.name]
        of_spans = (span._cumulative_worker_metrics for span in self._unnamed_spans)
        for metrics in (self._scheduler.cumulative_worker_metrics, *of_spans):
            for key in [key for key in metrics if key[0] == "execute" and key[1] not in kinds]:
                del metrics[key]
