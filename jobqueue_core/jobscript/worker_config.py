"""Carries this process's Dask settings to the workers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import dask.config
import yaml

from jobqueue_core.host.folder import WORKER_CONFIG, write_private
from jobqueue_core.options.settings import Settings

_BLAS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# What the nanny of Dask would set, had it not started from a fork server.
_NANNYS_HASH_SEED = "6640"
# These would make another process act as this one's client, or are carried in another way.
_ONLY_FOR_THIS_PROCESS = {
    "config",
    "internal_inherit_config",
    "jobqueue",
    "parent",
    "scheduler",
    "scheduler_address",
    "shuffle",
    "distributed.client.security_loader",  # Ours cannot be imported on a node without jobqueue.
}
# These would make a worker act as a scheduler, or hand it our keys.
_NOT_FOR_WORKERS = {
    "distributed.scheduler",
    "distributed.comm.require_encryption",
    *(f"distributed.comm.tls.{part}" for part in ("ca_file", "client", "scheduler", "worker")),
}


# Each of these wakes an idle worker and its nanny. The user's own settings come first.
_FEWER_WAKE_UPS = {
    "admin": {
        "tick": {"interval": "1s", "cycle": "5s"},  # It notices stalls of 3 s.
        "system-monitor": {"interval": "1s"},
    },
}


def worker_environment(settings: Settings, folder: Path) -> dict[str, str]:
    """Variables for the job script. Settings may hold secrets, so those go in a private file."""
    # These act only if set before Python starts, and some schedulers preset them to the whole job.
    worker = settings.worker
    defaults = dask.config.get("distributed.nanny.pre-spawn-environ", None) or {}
    names = ("MALLOC_TRIM_THRESHOLD_", "PYTHONHASHSEED", *_BLAS)
    values = {name: os.environ.get(name, defaults.get(name)) for name in names}
    if str(values["PYTHONHASHSEED"]) in ("None", "0"):
        values["PYTHONHASHSEED"] = _NANNYS_HASH_SEED
    if worker.blas_threads:
        values |= dict.fromkeys(_BLAS, worker.blas_threads)
    changed = dask.config.merge(
        {"distributed": _FEWER_WAKE_UPS}, changed_settings(_NOT_FOR_WORKERS)
    )
    if settings.job.walltime and not dask.config.get("distributed.worker.lifetime.restart", False):
        # As with --lifetime.
        changed["distributed"].setdefault("worker", {})["lifetime"] = {"duration": None}
    write_private(folder / WORKER_CONFIG, yaml.safe_dump(changed).encode())
    return {name: str(value) for name, value in values.items() if value is not None}


def changed_settings(left_out: Collection[str] = ()) -> dict[str, Any]:
    """The part of the Dask config that differs from the defaults, and that others can use."""
    defaults = dask.config.merge(*dask.config.defaults)
    return _changes(dask.config.config, defaults, {*_ONLY_FOR_THIS_PROCESS, *left_out})


def _changes(
    config: Mapping[str, Any], defaults: Any, left_out: Collection[str], path: str = ""
) -> dict[str, Any]:
    changed = {}
    for key, value in config.items():
        dotted = f"{path}{key}".replace("-", "_")
        default = defaults.get(key) if isinstance(defaults, Mapping) else None
        if dotted in left_out:
            continue
        if isinstance(value, Mapping):
            if inner := _changes(value, default, left_out, f"{dotted}."):
                changed[key] = inner
            continue
        with contextlib.suppress(yaml.YAMLError):  # A live object means nothing elsewhere.
            if yaml.safe_dump(value) != yaml.safe_dump(default):
                changed[key] = value
    return changed
