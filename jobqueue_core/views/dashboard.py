"""Adds our tables to Dask's own views: its dashboard, and its summary in a notebook."""

from __future__ import annotations

import html
import sys
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import dask.widgets
from distributed import Scheduler
from distributed.deploy.cluster import Cluster
from tornado import web

from jobqueue_core.dask_features import JOBS_MENU, JOBS_PAGE, NOTEBOOK_VIEW, Features
from jobqueue_core.detached import relay
from jobqueue_core.security.peers import is_from_this_user

LOG_PATH = "jobs/logs"
# The one page that Dask serves without Bokeh.
_PLAIN_MENU = ("info",)
_FORBIDDEN, _NOT_FOUND = 403, 404
EVERYWHERE = ("0.0.0.0", "::")
"""The addresses of a server that listens on every interface."""

_completed: weakref.WeakSet[Any] = weakref.WeakSet()
"""The widgets that have their controls. Dask makes one for each cluster, and keeps it."""


def notebook_view(cluster: Cluster, features: Features, tables: str, status: str | None) -> str:
    if not features.has(NOTEBOOK_VIEW):
        return tables
    details = getattr(cluster.scheduler_info, "_repr_html_", lambda: "Not started.")()
    summary = dask.widgets.get_template("cluster.html.j2").render(  # type: ignore[attr-defined]
        type=type(cluster).__name__,
        name=html.escape(cluster.name),
        workers=cluster.scheduler_info["workers"],
        dashboard_link=cluster.dashboard_link,
        scheduler_info_repr=details,
        cluster_status=status,
    )
    return f"{summary}{tables}"


def with_pool_controls(cluster: Cluster, tabs: Any, pool_names: Callable[[], list[str]]) -> Any:
    """Dask's widget, whose own controls name no pool. ``tabs`` is None without ipywidgets."""
    if tabs is not None and tabs not in _completed and len(names := pool_names()) > 1:
        from jobqueue_core.views.widget import pool_controls

        _completed.add(tabs)
        tabs.children[-1].children += (pool_controls(cluster, names),)
    return tabs


def add_jobs_page(
    scheduler: Scheduler,
    features: Features,
    prefix: str,
    render: Callable[[Sequence[str]], str],
    log_of: Callable[[str], Awaitable[str | None]],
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
        """The dashboard has no login, and logs are private. So it asks whose connection this is."""

        async def get(self, key: str) -> None:
            self.set_header("Content-Type", "text/plain; charset=utf-8")
            self.set_header("X-Content-Type-Options", "nosniff")
            connection: Any = self.request.connection
            peer = connection.stream.socket
            if not is_from_this_user(peer) or relay.is_for_another_user(peer):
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
