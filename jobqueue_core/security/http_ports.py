"""Puts `http_guard` before the HTTP servers of the Dask scheduler and workers. Nannies have none.

A worker's server starts before any plugin reaches it. So a job's environment takes its routes away,
and the plugin that brings the guard gives them back.
"""

from __future__ import annotations

from pathlib import Path

from distributed import Scheduler

from jobqueue_core.dask_features import Feature, Features
from jobqueue_core.on_nodes import add_worker_plugin
from jobqueue_core.security import http_guard, peers

DASHBOARD_GUARD = Feature(
    "other accounts on this host can read the dashboard",
    {
        "scheduler:http_server.handle_stream": "Replaced, to check each new connection.",
        "scheduler:http_server.address": "Says whether the user shares the dashboard.",
    },
)
WORKER_ROUTES = Feature(
    "the workers' HTTP ports serve neither /health nor /metrics",
    {
        "distributed:Scheduler.register_worker_plugin": "Sends the guard to each worker.",
        "distributed.http.utils:get_handlers": "Makes the routes that a worker started without.",
    },
)

WITHOUT_ROUTES = {"DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "'[]'"}
"""For a job's environment. The value is a shell word."""

_GUARD_AS_TEXT = "\n".join(Path(str(each.__file__)).read_text() for each in (peers, http_guard))


def guard_dashboard(scheduler: Scheduler, features: Features) -> None:
    """A new scheduler already listens. Call this before the event loop can accept a connection."""
    if features.has(DASHBOARD_GUARD):
        http_guard.guard(scheduler.http_server)


async def guard_workers(scheduler: Scheduler, features: Features) -> None:
    if features.has(WORKER_ROUTES):
        await add_worker_plugin(scheduler, "jobqueue-http", _GUARD_AS_TEXT, "GuardedRoutes")
