"""Follows the edges of Dask's task graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from distributed.scheduler import TaskState


def walk(
    first: Iterable[TaskState], after: Callable[[TaskState], Iterable[TaskState] | None]
) -> Iterator[TaskState]:
    """These, and all that ``after`` leads to from them, each once."""
    ahead, seen = list(first), set()
    while ahead:
        if (ts := ahead.pop()) not in seen:
            seen.add(ts)
            yield ts
            ahead += after(ts) or ()
