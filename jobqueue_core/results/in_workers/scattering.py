"""Lets a value be scattered under a name whose last value the owner has kept in reserve.

The owner drops such a value at a time of its own, and that order can cross the new value on its
way. So the worker ignores it until the owner has counted the new value.
"""

from typing import Any

UNUSED = "jobqueue-unused-"
"""How the ids begin of the orders to drop what was in reserve."""
COUNTED = "jobqueue-scatter-counted"


def let_new_values_win(worker: Any) -> None:
    update, free = worker.update_data, worker.stream_handlers["free-keys"]
    uncounted: set[Any] = set()

    def update_data(data: dict[Any, Any], stimulus_id: Any = None) -> Any:
        uncounted.update(data)
        for key in data:
            if key in worker.data:  # Dask would keep the old value.
                worker.data[key] = data[key]
        return update(data=data, stimulus_id=stimulus_id)

    def free_keys(keys: Any, stimulus_id: str) -> None:
        if stimulus_id.startswith(UNUSED):
            keys = [key for key in keys if key not in uncounted]
        free(keys=keys, stimulus_id=stimulus_id)

    worker.update_data = worker.handlers["update_data"] = update_data
    worker.stream_handlers["free-keys"] = free_keys
    worker.stream_handlers[COUNTED] = lambda keys: uncounted.difference_update(keys)
