"""What every job is given: two small programs as files, and the user's import path as it joins."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from distributed import Scheduler

from jobqueue_core.dask_features import Feature, Features
from jobqueue_core.host.folder import PRELOAD, WORKER_LAUNCHER, write_private
from jobqueue_core.on_nodes.import_path import IMPORT_PATH, ImportPath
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


def write_programs(inputs: Path) -> None:
    for name, text in _PROGRAMS.items():
        write_private(inputs / name, text)


async def prepare_for_workers(
    scheduler: Scheduler, features: Features, warn: Callable[[str], None]
) -> None:
    if features.has(VERSION_CHECK):
        check_joining_workers(scheduler, warn)
    if features.has(IMPORT_PATH):
        await ImportPath(scheduler).start()
    features.has(FAST_START)  # The nodes do without it by themselves, but have no way to warn.
