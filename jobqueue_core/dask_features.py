"""Every private or undocumented name of Dask and tornado that we use, by the feature that needs it.

Any release of Dask may drop one. Code asks `Features.has` before it uses them, so that only that
feature is turned off, with one warning. A test checks that the installed Dask has them all.

A name is written ``module:attribute``. In place of a module, ``scheduler`` and ``cluster`` stand
for the live objects. A step of the path may be a key of a mapping.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from importlib_metadata import version


@dataclass(frozen=True, eq=False)
class Feature:
    """Something that we can do only while Dask has certain names."""

    without_it: str
    """What the user loses."""
    names: Mapping[str, str]
    """Each name, and why we need it."""


_LIVE = ("scheduler", "cluster")
_CLUSTER = "distributed.deploy.cluster:Cluster"

LIVE_INFO = Feature(
    "cluster.scheduler_info is not kept up to date",
    {
        f"{_CLUSTER}._start": "Subscribes to the coming and going of workers.",
        f"{_CLUSTER}._close": "Ends that, and is what `async with` calls.",
        f"{_CLUSTER}._update_worker_status": "Overridden: a KeyError would end the subscription.",
        "cluster:_watch_worker_status_comm": "Closed before the Dask scheduler, or it complains.",
    },
)
CLUSTER_LOG = Feature(
    "cluster.get_logs() lacks the cluster's own messages",
    {"cluster:_cluster_manager_logs": "The list that get_logs() reads."},
)
ERRORS_IN_WAITS = Feature(
    "wait_for_workers() cannot say why no worker comes",
    {f"{_CLUSTER}._wait_for_workers": "Overridden, to raise the reason for a stop."},
)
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
REMOTE_SCALING = Feature(
    "a handle from connect() or detach=True cannot steer the cluster",
    {"scheduler:handlers": "Gets operations of ours."},
)
FREEING = Feature(
    "a closed cluster may stay in memory",
    {
        "distributed.core:_expects_comm.cache_clear": "Caches the Dask scheduler's methods.",
        "distributed.core:has_keyword.cache_clear": "So does this.",
    },
)
WORKLOAD = Feature(
    "pools do not adapt separately, and tasks that no worker will ever run are not failed",
    {
        "scheduler:queued": "The tasks that wait for a free thread.",
        "scheduler:unrunnable": "The tasks that wait for a suitable worker.",
        "scheduler:task_prefixes": "The kinds of task.",
        "distributed.scheduler:TaskPrefix.duration_average": "How long a kind of task takes.",
        "distributed.scheduler:TaskPrefix.max_exec_time": "The same, while none has finished.",
        "distributed.scheduler:WorkerState.long_running": "The tasks that hold no thread.",
    },
)
FAILING_TASKS = Feature(
    "a task that can never finish waits, instead of raising the reason",
    {
        "scheduler:transition": "Moves a task to `erred`.",
        "scheduler:transitions": "Passes that on to the tasks that depend on it.",
    },
)
RETRYING = Feature(
    "tasks that max_core_hours failed stay failed when it is raised",
    {"scheduler:stimulus_retry": "What Client.retry() calls."},
)
SCATTER_WAITS = Feature(
    "scatter() cannot say why no worker comes",
    {"scheduler:handlers.scatter": "Patched, since scattering needs a worker but makes no task."},
)
PAUSING = Feature(
    "a job that is about to leave still gets new tasks",
    {
        "scheduler:handle_worker_status_change": "Stops tasks from being sent to a worker.",
        "scheduler:worker_send": "Tells the worker. retire_workers() would not wait for tasks.",
    },
)
QUICK_EXIT = Feature(
    "workers wait for abandoned tasks before they exit",
    {"scheduler:worker_send": "Sends `close` with executor_wait=False."},
)
RECLAIMING = Feature(
    "a job that is about to leave keeps the tasks that it has not started",
    {
        "scheduler:stream_handlers": "Patched, to hear the answers to our `steal-request`s.",
        "scheduler:worker_send": "Sends them.",
        "scheduler:transitions": "Releases a task that a worker gave back.",
        "distributed.scheduler:WorkerState.executing": "The tasks that have started.",
        "distributed.scheduler:WorkerState.long_running": "So have these.",
    },
)
TASK_RETRIES = Feature(
    "a task that is longer than the walltime is tried for ever",
    {"distributed.scheduler:WorkerState.executing": "The tasks that a walltime cuts short."},
)
SHUFFLE_RETRIES = Feature(
    "a P2P shuffle that is longer than the walltime is tried for ever",
    {
        "distributed.shuffle._core:barrier_key": "Names a shuffle through its restarts.",
        "scheduler:plugins.shuffle.active_shuffles": "Which workers take part in which shuffle.",
    },
)
PARKING = Feature(
    "results are lost when no other job can take them",
    {
        "scheduler:add_replica": "Patched, so that a worker takes a result over from the disk.",
        "scheduler:remove_replica": "Patched, so that the disk takes it over from the last worker.",
        "scheduler:update_data": "Patched, since scattering can give a key a new value.",
        "scheduler:handlers.update_data": "The same.",
        "scheduler:handlers.gather": "Patched, to give parked results to clients.",
        "scheduler:rpc.reuse": "Lends a connection to a worker.",
        "scheduler:transitions": "Releases a result whose file is damaged.",
        "distributed.worker:Worker.get_data": "Its reply is what a file holds.",
        "distributed.comm.tcp:_add_frames_header": "Writes the format that wire.py reads.",
        "distributed.protocol.utils:unpack_frames": "Splits a file into its frames.",
    },
)
PROGRESS = Feature(
    "work that never gets further goes on for ever",
    {"scheduler:task_groups": "Counts tasks by state, without a visit to each."},
)
EXCUSING = Feature(
    "tasks are blamed for workers that were pre-empted",
    {
        "scheduler:remove_worker": "Patched, to hold a task that it would fail.",
        "scheduler:handlers.unregister": "The same, as a nanny calls it.",
        "scheduler:allowed_failures": "The limit.",
        "scheduler:transitions": "Takes a held task off its worker, and lets it go again.",
        "distributed.scheduler:TaskState.suspicious": "The count.",
        "scheduler:get_events": "Tells which workers their nannies killed for their memory.",
    },
)
IMPORT_PATH = Feature(
    "workers do not get your sys.path, and quit over a task that they cannot load",
    {
        "distributed:Scheduler.register_worker_plugin": "Runs users_code.py in each worker.",
        "distributed:Scheduler.register_nanny_plugin": "And in each nanny.",
        "scheduler:stream_handlers.update-graph": "Patched, to send a changed path first.",
        "scheduler:handlers.broadcast": "The same.",
        "scheduler:handlers.scatter": "The same.",
        "scheduler:handlers.register_worker_plugin": "The same.",
        "scheduler:handlers.register_nanny_plugin": "The same.",
        "distributed.protocol.core:pickle.loads": "Patched in workers, where it loads each task.",
        "dask._task_spec:Task": "Takes the place of one that cannot be loaded.",
    },
)
VERSION_CHECK = Feature(
    "workers with another Python or Dask are not reported when they join",
    {
        "scheduler:handlers.register-worker": "Patched, to see a worker that Dask cannot take.",
        "distributed.versions:get_versions": "The form in which a worker reports its versions.",
    },
)
SILENCE = Feature(
    "a crashed node is noticed only after five minutes",
    {
        "scheduler:rpc": "Calls a nanny.",
        "distributed.scheduler:WorkerState.last_seen": "The latest heartbeat.",
    },
)
METERING = Feature(
    "the report lacks tasks, CPU use and memory",
    {
        "distributed:Scheduler.register_worker_plugin": "Has each worker send two more metrics.",
        "distributed.scheduler:WorkerState.metrics": "Where they arrive.",
        "distributed.scheduler:WorkerState.executing": "How long the tasks in hand have run.",
    },
)
TLS_FIX = Feature(
    "the end of one TLS connection may break another, and hold its memory",
    {
        "tornado.iostream:SSLIOStream.close_fd": "Patched by tls_errors.py, under TLS only.",
        "distributed:Scheduler.register_worker_plugin": "Applies that patch in each worker.",
        "distributed:Scheduler.register_nanny_plugin": "And in each nanny.",
    },
)
FAST_START = Feature(
    "the workers of a job start more slowly",
    {
        "distributed.utils:get_mp_context": "The fork server, which worker_launcher.py starts.",
        "distributed._signals:wait_for_signals": "A module that each worker would import.",
    },
)


class Features:
    """Which features work with the installed Dask. Each is looked up when it is first needed."""

    def __init__(self, cluster: object, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._known: dict[Feature, bool] = {}
        self.live_objects: dict[str, object] = {"cluster": cluster}

    def has(self, feature: Feature) -> bool:
        if feature not in self._known:
            missing = [name for name in feature.names if not self._exists(name)]
            self._known[feature] = not missing
            if missing:
                self._warn(
                    f"With distributed {version('distributed')}, {feature.without_it}: it lacks "
                    f"{missing[0].replace(':', '.')}. Upgrade jobqueue-core, or use an older Dask."
                )
        return self._known[feature]

    def _exists(self, name: str) -> bool:
        root, _, path = name.partition(":")
        try:
            found: Any = self.live_objects[root] if root in _LIVE else importlib.import_module(root)
            for step in path.split("."):
                found = found[step] if isinstance(found, Mapping) else getattr(found, step)
        except (ImportError, AttributeError, KeyError):
            return False
        return True
