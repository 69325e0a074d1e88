"""Recognizes the tasks of a P2P shuffle whose results only stand for data that is elsewhere."""

from __future__ import annotations

import itertools

from dask.typing import Key
from distributed.scheduler import TaskState


def is_token(ts: TaskState) -> bool:
    """Whether it is a shuffle's barrier or one of its inputs."""
    return is_barrier(ts.key) or any(
        # An input that Dask has fused with the steps before it has an alias under its old key.
        is_token(each) if _is_alias(each) else is_barrier(each.key)
        for each in itertools.islice(ts.dependents, 2)
    )


def tokens_of(barrier: TaskState) -> list[TaskState]:
    """It, its inputs, and the tasks of which those are aliases."""
    aliases = filter(_is_alias, barrier.dependencies)
    return [barrier, *barrier.dependencies, *(each for ts in aliases for each in ts.dependencies)]


def _is_alias(ts: TaskState) -> bool:
    return type(ts.run_spec).__name__ == "Alias"  # Its module is private.


def is_barrier(key: Key) -> bool:
    return isinstance(key, str) and key.startswith("shuffle-barrier-")
