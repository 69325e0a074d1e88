"""Carries out the owner's request to write some results."""

from collections.abc import Sequence
from typing import Any

from jobqueue_core.results.in_workers.records import (
    Files,
    Parts,
    packed,
    result_label,
    size_of,
    why_of,
)

# Smaller results share a file, since quotas also count files. It stays until all are released.
OWN_FILE_FROM = 2**20
WRITTEN, FAILED, UNPICKLABLE, NO_ROOM, NOT_WORTH_IT = range(5)

Outcome = tuple[Any, ...]
"""``WRITTEN`` with a name, offset and size; ``FAILED`` with an errno and words; or another code."""


def write_results(
    files: Files,
    values: Sequence[tuple[object, float]],
    *,
    prefix: str,
    shared: str,
    offset: int,
    room: float,
) -> list[Outcome]:
    """Each value comes with the most bytes that it is worth. Few are serialized at a time.

    A large one gets the file ``<prefix>-<its index>``. The others are added to ``shared``.
    """
    outcomes: list[Outcome] = []
    small: list[tuple[str, Parts]] = []
    end, of_shared = offset, None
    for index, (value, worth) in enumerate(values):
        try:
            payload = packed(value)
        except Exception:
            outcomes.append((UNPICKLABLE,))
            continue
        size = size_of(payload)
        if size > min(worth, room):
            outcomes.append((NOT_WORTH_IT if size > worth else NO_ROOM,))
            continue
        room -= size
        if size >= OWN_FILE_FROM:
            name = f"{prefix}-{index}"
            failure = _failure_of(files, name, 0, [(result_label(name, 0), payload)])
            outcomes.append(failure or (WRITTEN, name, 0, size))
        else:
            small.append((result_label(shared, end), payload))
            outcomes.append((WRITTEN, shared, end, size))
            end += size
            if end - offset >= OWN_FILE_FROM:
                of_shared = of_shared or _failure_of(files, shared, offset, small)
                offset, small = end, []
    if failure := of_shared or (_failure_of(files, shared, offset, small) if small else None):
        return [failure if each[:2] == (WRITTEN, shared) else each for each in outcomes]
    return outcomes


def _failure_of(
    files: Files, name: str, offset: int, records: Sequence[tuple[str, Parts]]
) -> Outcome | None:
    try:
        files.write_records(name, offset, records)
    except OSError as error:
        return FAILED, *why_of(error)
    return None
