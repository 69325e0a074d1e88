"""A cluster's messages to its user, and keeping Dask's own log quiet while it is open."""

from __future__ import annotations

import contextlib
import contextvars
import datetime
import logging
import re
import threading
from collections.abc import Callable, Iterator

_LINES_KEPT = 1000
# C0 but for tab and line feed, DEL and C1, the marks that reorder or break a line, and the
# surrogates that stand for raw bytes.
_CONTROL_CODES = re.compile(
    r"[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)

_lock = threading.Lock()
# The level that each open cluster asked for, the newest last.
_asked: list[int] = []
_quietened: set[logging.Handler] = set()


def as_text(words: str) -> str:
    """A job's or a scheduler's words for a terminal, with each control code spelled out."""
    return _CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], words.replace("\r\n", "\n"))


def _spell_out_codes(record: logging.LogRecord) -> bool:
    record.msg, record.args = as_text(record.getMessage()), ()
    return True


logging.getLogger("jobqueue").addFilter(_spell_out_codes)


class ClusterLog:
    """Shows each message, keeps the latest for ``get_logs()``, and passes them to listeners."""

    def __init__(self) -> None:
        self.lines: list[tuple[datetime.datetime, str]] = []
        self.listeners: list[Callable[[int, str], object]] = []

    def record(self, level: int, message: str) -> None:
        message = as_text(message)
        tell_user(level, message)
        if level >= logging.INFO:
            for listener in self.listeners:
                listener(level, message)
            self.lines.append((datetime.datetime.now(), message))
            del self.lines[:-_LINES_KEPT]

    def warn(self, message: str) -> None:
        self.record(logging.WARNING, message)


@contextlib.contextmanager
def silenced(level: str | int) -> Iterator[None]:
    """Hide what is below this level.

    Dask's own function for it goes wrong unless clusters close in the reverse order of their start.
    """
    number = level_number(level)
    with _lock:
        _asked.append(number)
        _apply()
    try:
        yield
    finally:
        with _lock:
            _asked.remove(number)
            _apply()


def tell_user(level: int, message: str) -> None:
    """Log it in no context. Jupyter would show it under the cell that made the cluster."""
    contextvars.Context().run(logging.getLogger("jobqueue").log, level, "%s", message)


def level_number(level: str | int) -> int:
    return int(logging.getLevelName(level.upper())) if isinstance(level, str) else level


def _apply() -> None:
    """A filter, since a handler's level would also hide the other loggers that share it."""
    if _asked:
        for handler in logging.getLogger("distributed").handlers:
            if isinstance(handler, logging.StreamHandler):
                _quietened.add(handler)
                handler.addFilter(_is_shown)
    else:
        while _quietened:
            _quietened.pop().removeFilter(_is_shown)


def _is_shown(record: logging.LogRecord) -> bool:
    is_dasks = record.name.partition(".")[0] == "distributed"
    return not is_dasks or all(record.levelno >= level for level in _asked[-1:])


@contextlib.contextmanager
def filtered(logger: str, keep: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Drop the records of one of Dask's loggers that are not to be kept."""

    def own_filter(record: logging.LogRecord) -> bool:  # Another cluster may add the same ``keep``.
        return keep(record)

    logging.getLogger(logger).addFilter(own_filter)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(own_filter)
