"""Follows the edges of Dask's task graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Task = TypeVar("_Task")


def walk(
    first: Iterable[_Task], after: Callable[[_Task], Iterable[_Task] | None]
) -> Iterator[_Task]:
    """These, and all that ``after`` leads to from them, each once."""
    ahead, seen = list(first), set()
    while ahead:
        if (ts := ahead.pop()) not in seen:
            seen.add(ts)
            yield ts
            ahead += after(ts) or ()
