"""Adds the Jobs page to Dask's dashboard."""

from __future__ import annotations

import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from distributed import Scheduler
from tornado import web

from jobqueue_core.dask_features import Feature, Features

JOBS_PAGE = Feature(
    "the dashboard has no Jobs page",
    {"scheduler:http_application.add_application": "Adds the page's route."},
)
JOBS_MENU = Feature(
    "the dashboard's menu has no entry for the Jobs page",
    {"distributed.dashboard.scheduler:template_variables": "Holds the entries of the menu."},
)
DASHBOARD_HOST = Feature(
    "dashboard_link may name the wrong host",
    {"scheduler:http_server.address": "Dask assumes that it is the Dask scheduler's own."},
)

LOG_PATH = "jobs/logs"
# The one page that Dask serves without Bokeh.
_PLAIN_MENU = ("info",)
_FORBIDDEN, _NOT_FOUND = 403, 404
EVERYWHERE = ("0.0.0.0", "::")
"""The addresses of a server that listens on every interface."""


def dashboard_socket(scheduler: Any, features: Features) -> tuple[str, int]:
    """The host and port on which it listens."""
    if not features.has(DASHBOARD_HOST):
        return EVERYWHERE[0], scheduler.identity()["services"].get("dashboard", 0)
    return scheduler.http_server.address, scheduler.http_server.port


def add_jobs_page(
    scheduler: Scheduler,
    features: Features,
    prefix: str,
    render: Callable[[Sequence[str]], str],
    log_of: Callable[[str], Awaitable[str | None]],
    is_users: Callable[[socket.socket], bool],
) -> None:
    """``render`` gets the names of the dashboard's pages, and ``log_of`` a job's key."""
    if not features.has(JOBS_PAGE):
        return
    menu = _join_menu(scheduler, features)

    class JobsPage(web.RequestHandler):
        """Rendered anew for each request."""

        def get(self) -> None:
            self.write(render(menu))

    class LogPage(web.RequestHandler):
        """Logs stay private on a dashboard that the user shares."""

        async def get(self, key: str) -> None:
            self.set_header("Content-Type", "text/plain; charset=utf-8")
            self.set_header("X-Content-Type-Options", "nosniff")
            connection: Any = self.request.connection
            if not is_users(connection.stream.socket):
                self.set_status(_FORBIDDEN)
                self.write("Only the cluster's owner, on its host or through ssh, can read a log ")
                self.write("here. Use `jobqueue logs JOB`.")
            elif (log := await log_of(key)) is None:
                self.set_status(_NOT_FOUND)
                self.write("That job has no log, or it cannot be read just now.")
            else:
                self.write(log)

    root = f"/{prefix.strip('/')}".rstrip("/")
    routes: Any = [(f"{root}/jobs", JobsPage), (rf"{root}/{LOG_PATH}/(\w+-\d+-\d+)", LogPage)]
    scheduler.http_application.add_application(web.Application(routes))


def _join_menu(scheduler: Scheduler, features: Features) -> Sequence[str]:
    # Dask loads this module, and has a menu, only where Bokeh is installed.
    dashboard = sys.modules.get("distributed.dashboard.scheduler")
    if not dashboard or not features.has(JOBS_MENU):
        return _PLAIN_MENU
    variables = dashboard.template_variables
    if callable(variables):  # In older versions it is one mapping for all.
        variables = variables(scheduler)
        variables.get("plots", []).insert(0, {"url": "jobs", "name": "Jobs"})
    return tuple(variables.get("pages", _PLAIN_MENU))
