"""Dask on HPC batch schedulers. The names in ``__all__`` are the whole public interface."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from jobqueue_core.compat.classes import cluster_classes
from jobqueue_core.compat.replace import replace_dask_jobqueue
from jobqueue_core.errors import (
    BudgetError,
    CommandError,
    ConfigError,
    JobFailedError,
    JobqueueError,
    PluginError,
    SubmitError,
)
from jobqueue_core.hookspecs import hookimpl
from jobqueue_core.lazy import on_first_use
from jobqueue_core.model import (
    Bytes,
    Command,
    Dialogue,
    Failure,
    Interruption,
    JobRecord,
    JobSpec,
    JobState,
    Result,
    Status,
    Syntax,
    Variables,
    quote,
)
from jobqueue_core.version import __version__ as __version__

if TYPE_CHECKING:
    from jobqueue_core.cluster import JobqueueCluster
    from jobqueue_core.detached import RunningCluster
else:
    __getattr__ = on_first_use(__name__, JobqueueCluster="cluster")

__all__ = [
    "BudgetError",
    "Bytes",
    "Command",
    "CommandError",
    "ConfigError",
    "Dialogue",
    "Failure",
    "Interruption",
    "JobFailedError",
    "JobRecord",
    "JobSpec",
    "JobState",
    "JobqueueCluster",
    "JobqueueError",
    "PluginError",
    "Result",
    "Status",
    "SubmitError",
    "Syntax",
    "Variables",
    "cluster_classes",
    "connect",
    "hookimpl",
    "make_cluster",
    "quote",
    "replace_dask_jobqueue",
]


def make_cluster(scheduler: str | None = None, /, **options: Any) -> JobqueueCluster:
    """Start a Dask cluster whose workers run as jobs of a batch scheduler.

    With no ``scheduler``, use ``jobqueue.default`` from the Dask config, or else the one
    that is detected on this machine. Options not given come from ``jobqueue.<scheduler>.*``.

    With ``detach=True`` or a ``scheduler_job``, the cluster outlives this process, and the same
    call attaches to it again. Then ``shutdown()`` ends it, and ``close()`` only disconnects.
    """
    from jobqueue_core.cluster import JobqueueCluster, handle_if_detached

    if handle := handle_if_detached(scheduler, options):
        return cast("JobqueueCluster", handle)  # It has the same methods.
    return JobqueueCluster(scheduler, **options)


def connect(name: str, *, shutdown_on_close: bool = False) -> RunningCluster:
    """A cluster that another process of this user runs, for ``Client(connect("mine"))``.

    A campaign that rests is resumed. The handle's ``close()`` only disconnects, unless
    ``shutdown_on_close`` is set.
    """
    from jobqueue_core.detached import RunningCluster

    handle = RunningCluster.from_name(name)
    handle.shutdown_on_close = shutdown_on_close
    return handle
