"""The task that stands for a scattered value which a resume did not find."""

from __future__ import annotations

from typing import Any

from dask.typing import Key

LOST = "This scattered value was not saved, or its file has been deleted. Scatter it again."
_CODE = f"raise RuntimeError({LOST!r})"


def task_for_lost_value(key: Key) -> Any:
    """In case it is needed after all, or is retried."""
    from dask._task_spec import Task

    return Task(key, exec, _CODE)


def stands_for_lost_value(spec: Any) -> bool:
    return getattr(spec, "func", None) is exec and spec.args == (_CODE,)
