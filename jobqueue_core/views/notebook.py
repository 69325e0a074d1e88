"""How a cluster, or a handle on one, looks in a notebook: Dask's own view, with our tables."""

# Cluster has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import functools
import html
import logging
from typing import Any

import dask.widgets
from distributed.deploy.cluster import Cluster

from jobqueue_core import logs
from jobqueue_core.dask_features import Feature, Features

_CLUSTER = "distributed.deploy.cluster:Cluster"
NOTEBOOK_VIEW = Feature(
    "a notebook shows only the tables of pools and jobs",
    {
        "dask.widgets:get_template": "Dask's own summary would not escape the cluster's name.",
        f"{_CLUSTER}._scaling_status": "Overridden, to show pools in the widget.",
        f"{_CLUSTER}._supports_scaling": "Overridden, since its own controls name no pool.",
        f"{_CLUSTER}._widget": "Overridden, to add controls for each pool.",
        "cluster:_adaptive": "The widget stops it before it scales.",
    },
)


class ClusterWithTables(Cluster):
    """A subclass gives the tables and the pools."""

    _widget_has_pools = False

    def _tables_html(self, *, with_jobs: bool) -> str:
        raise NotImplementedError

    def _pool_scaling(self) -> dict[str, bool]:
        """For each pool, whether it has been scaled or adapts."""
        raise NotImplementedError

    @functools.cached_property
    def _has_dasks_view(self) -> bool:
        warn = functools.partial(logs.tell_user, logging.WARNING)
        return Features(warn, cluster=self).has(NOTEBOOK_VIEW)

    def _repr_html_(self, cluster_status: str | None = None) -> str:
        tables = self._tables_html(with_jobs=True)
        if not self._has_dasks_view:
            return tables
        details = getattr(self.scheduler_info, "_repr_html_", lambda: "Not started.")()
        summary = dask.widgets.get_template("cluster.html.j2").render(  # type: ignore[attr-defined]
            type=type(self).__name__,
            name=html.escape(self.name),
            workers=self.scheduler_info["workers"],
            dashboard_link=self.dashboard_link,
            scheduler_info_repr=details,
            cluster_status=cluster_status,
        )
        return f"{summary}{tables}"

    def _scaling_status(self) -> str:
        return self._tables_html(with_jobs=False)

    @property
    def _supports_scaling(self) -> bool:  # type: ignore[override]
        return len(self._pool_scaling()) == 1

    def _widget(self) -> Any:
        """Dask makes one for each cluster, and keeps it. It is None without ipywidgets."""
        tabs = super()._widget()
        if tabs is not None and not self._widget_has_pools:
            from jobqueue_core.views.widget import pool_controls

            self._widget_has_pools = True
            if len(names := list(self._pool_scaling())) > 1:
                tabs.children[-1].children += (pool_controls(self, names),)
        return tabs
