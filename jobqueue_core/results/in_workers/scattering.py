"""Lets a value be scattered under a name whose last value the owner has kept in reserve.

The owner drops such a value at a time of its own, and that order can cross the new value on its
way. So the worker ignores it until the owner has counted the new value.
"""

import asyncio
from collections import defaultdict
from typing import Any

UNUSED = "jobqueue-unused-"
"""How the ids begin of the orders to drop what was in reserve."""
COUNTED = "jobqueue-scatter-counted"
MARK = "jobqueue-mark"
"""It does nothing, but a call can wait for it, and so for all orders before it."""


def let_new_values_win(worker: Any) -> None:
    update, free = worker.update_data, worker.stream_handlers["free-keys"]
    uncounted: set[Any] = set()
    marks: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    def update_data(data: dict[Any, Any], stimulus_id: Any = None) -> Any:
        if stimulus_id is None:  # Otherwise the worker has only fetched a copy.
            uncounted.update(data)
            for key in data:
                if key in worker.data:  # Dask would keep the old value.
                    worker.data[key] = data[key]
        return update(data=data, stimulus_id=stimulus_id)

    def free_keys(keys: Any, stimulus_id: str) -> None:
        if stimulus_id.startswith(UNUSED):
            keys = [key for key in keys if key not in uncounted]
        free(keys=keys, stimulus_id=stimulus_id)

    async def await_mark(mark: str) -> None:
        await marks[mark].wait()
        del marks[mark]

    worker.update_data = worker.handlers["update_data"] = update_data
    worker.handlers["jobqueue_await_mark"] = await_mark
    worker.stream_handlers["free-keys"] = free_keys
    worker.stream_handlers[COUNTED] = lambda keys: uncounted.difference_update(keys)
    worker.stream_handlers[MARK] = lambda mark: marks[mark].set()
