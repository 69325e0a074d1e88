"""What every job is given: two small programs as files, and more code as its workers join."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from distributed import Scheduler

from jobqueue_core.dask_features import Feature, Features
from jobqueue_core.host.folder import PRELOAD, WORKER_LAUNCHER, write_private
from jobqueue_core.on_nodes.import_path import IMPORT_PATH, ImportPath
from jobqueue_core.on_nodes.shipping import add_nanny_plugin, add_worker_plugin, run_on_nodes
from jobqueue_core.on_nodes.versions import VERSION_CHECK, check_joining_workers

FAST_START = Feature(
    "the workers of a job start more slowly",
    {
        "distributed.utils:get_mp_context": "The fork server, which worker_launcher.py starts.",
        "distributed._signals:wait_for_signals": "A module that each worker would import.",
    },
)

# Read at once, since an upgrade may replace the files while a cluster runs.
_PROGRAMS = {
    name: Path(__file__).with_name(source).read_bytes()
    for name, source in ((PRELOAD, "nanny_preload.py"), (WORKER_LAUNCHER, "worker_launcher.py"))
}
_GRACE_TIME = Path(__file__).with_name("grace_time.py").read_text()
_SHORT_SOCKET = Path(__file__).with_name("short_socket.py").read_text()
_OVERHEAD = Path(__file__).with_name("overhead.py").read_text()


def write_programs(inputs: Path) -> None:
    for name, text in _PROGRAMS.items():
        write_private(inputs / name, text)


async def prepare_for_workers(
    scheduler: Scheduler, features: Features, warn: Callable[[str], None]
) -> None:
    await run_on_nodes(scheduler, "jobqueue-sigterm", _GRACE_TIME)
    await add_worker_plugin(scheduler, "jobqueue-grace-time", _GRACE_TIME, "GraceTime")
    await add_worker_plugin(scheduler, "jobqueue-overhead", _OVERHEAD, "LessOverhead")
    await add_nanny_plugin(scheduler, "jobqueue-overhead", _OVERHEAD, "LessInNanny")
    await add_nanny_plugin(scheduler, "jobqueue-short-socket", _SHORT_SOCKET, "ShortSocket")
    if features.has(VERSION_CHECK):
        check_joining_workers(scheduler, warn)
    if features.has(IMPORT_PATH):
        await ImportPath(scheduler).start()
    features.has(FAST_START)  # The nodes do without it by themselves, but have no way to warn.
