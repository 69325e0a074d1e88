"""Bounds the records that a Dask scheduler would keep for ever, and quiets its notes on shuffles.

Dask keeps a span, with its groups of tasks and its metrics, for every computation, and a topic of
events for every worker and client that it has had. Its work stealing keeps the workers themselves.
"""

from __future__ import annotations

import logging
import time
from typing import Any

from jobqueue_core.dask_features import Feature

HISTORIES = Feature(
    "the Dask scheduler grows with each computation and each worker",
    {
        "scheduler:computations": "Dask bounds these. As many spans are kept.",
        "scheduler:_broker._topics": "The events. Dask empties a worker's an hour after it went.",
        "distributed.spans:SpansSchedulerExtension.heartbeat": "Patched, for spans that are gone.",
    },
)

_BETWEEN_REVIEWS = 10
# Dask logs these of every shuffle as warnings, although nothing is wrong.
_ROUTINE = ("Shuffle %s initialized by task", "Shuffle %s deactivated due to stimulus")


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
        self._reviewed_at, topics = time.monotonic(), self._scheduler._broker._topics
        for name, topic in list(topics.items()):
            if topic.count and not (topic.events or topic.subscribers):
                del topics[name]
        stealing = self._scheduler.extensions.get("stealing")  # The user may have turned it off.
        for name in ("in_flight_occupancy", "in_flight_tasks"):
            table = getattr(stealing, name, {})
            for ws in [ws for ws, amount in table.items() if not amount]:
                del table[ws]
        if self._spans and (kept := self._scheduler.computations.maxlen) is not None:
            self._drop_spans(max(1, kept))

    def _drop_spans(self, kept: int) -> None:
        spans = self._spans
        unnamed = spans.spans_search_by_name.get(("default",), [])
        # A group that Dask still has may get more tasks, which then look for its span.
        in_use = {group.span_id for group in self._scheduler.task_groups.values()}
        if old := {s for s in unnamed[:-kept] if s.id not in in_use and not s.children}:
            for listing in (unnamed, spans.spans_search_by_tag["default"], spans.root_spans):
                listing[:] = [span for span in listing if span not in old]
            for span in old:
                del spans.spans[span.id]
