"""Lets ``scatter`` wait for a job, since it needs a worker but makes no task."""

from __future__ import annotations

import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Client


def wait_before_scatter(scheduler: Any, wait: Callable[[float | None], Awaitable[None]]) -> None:
    """``wait`` gets the user's own timeout, if there is one."""
    scatter = scheduler.handlers["scatter"]

    async def handler(**message: Any) -> Any:
        began = time.monotonic()
        await wait(None if message["timeout"] == _filled_in() else message["timeout"])
        message["timeout"] -= time.monotonic() - began
        return await scatter(**message)

    scheduler.handlers["scatter"] = handler
    mark_own_timeouts()


@functools.cache
def mark_own_timeouts() -> None:
    """In this process, a timeout that only happens to equal Dask's is sent a microsecond longer."""
    scatter: Any = Client.scatter

    @functools.wraps(scatter)
    def marking(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("timeout") == _filled_in():
            kwargs["timeout"] += 1e-6
        return scatter(*args, **kwargs)

    Client.scatter = marking  # type: ignore[method-assign]


def _filled_in() -> float:
    """A client fills in its timeout for connecting, which is no measure for a queue."""
    return float(parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))
