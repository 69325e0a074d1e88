"""Numbers and tables as plain text."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from dask.utils import format_bytes

from jobqueue_core.logs import as_text


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns, each row on one line."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def printable(value: object) -> str:
    """A user's or a scheduler's words as text, on one line."""
    return as_text(str(value)).replace("\n", " ").replace("\t", " ")


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def moment(at: datetime, now: float) -> str:
    """In local time, with the day unless that is today."""
    at = at.astimezone()
    is_today = at.date() == datetime.fromtimestamp(now).date()
    return f"{at:%H:%M:%S}" if is_today else f"{at:%H:%M on %Y-%m-%d}"


def hours(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 or not amount else f"{amount:.4f}"


def size(nbytes: int | None) -> str:
    return format_bytes(nbytes) if nbytes else "unknown"


def percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "0%"
