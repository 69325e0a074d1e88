"""Tells of workers whose Python or Dask is not that of this process."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

from distributed import Scheduler

from jobqueue_core.batch.explain import CANNOT_JOIN
from jobqueue_core.dask_features import Feature
from jobqueue_core.on_nodes.users_code import (
    SAME_ENVIRONMENT,
    differences,
    these_versions,
)

VERSION_CHECK = Feature(
    "workers with another Python or Dask are not reported when they join",
    {
        "scheduler:handlers.register-worker": "Patched, to see a worker that Dask cannot take.",
    },
)


def differences_in(reported: dict[str, Any]) -> str:
    """For the versions that a worker gave when it joined."""
    packages = reported.get("packages") or {}
    python = ".".join(str(packages.get("python", "")).split(".")[:2])
    theirs = {
        "Python": python,
        **{name: packages.get(name, "") for name in ("dask", "distributed")},
    }
    return differences(theirs, these_versions())


def check_joining_workers(scheduler: Scheduler, warn: Callable[[str], None]) -> None:
    """Warn once of each difference, and refuse in words a worker that Dask would leave hanging."""
    register = scheduler.handlers["register-worker"]
    signature, warn_once = inspect.signature(register), functools.cache(warn)

    @functools.wraps(register)  # Dask reads its signature.
    async def check(comm: Any, **message: Any) -> Any:
        if different := differences_in(message.get("versions") or {}):
            try:
                signature.bind(comm, **message)
            except TypeError:  # The worker logs the refusal, and exits.
                refusal = f"{CANNOT_JOIN} {different}. {SAME_ENVIRONMENT}"
                await comm.write({"status": "error", "message": refusal, "time": time.time()})
                return None
            warn_once(f"Workers have {different}, so tasks may fail. {SAME_ENVIRONMENT}")
        return await register(comm, **message)

    scheduler.handlers["register-worker"] = check
