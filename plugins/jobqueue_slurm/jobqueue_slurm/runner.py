"""For scripts written for dask-jobqueue's ``SLURMRunner``."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from jobqueue_core import JobqueueCluster

# Keywords of Dask's Worker that its command takes too, and that are no options of ours.
_AS_FLAGS = {"memory_limit", "preload", "lifetime", "lifetime_stagger"}


class SLURMRunner(JobqueueCluster):
    """``make_cluster("slurm", in_allocation=True)``, in a script that ``srun`` may run many times.

    Only the first task carries on, and starts workers on all of the job's nodes. No
    ``scheduler_file`` is needed. ``worker_options`` are taken as this cluster's options.
    """

    def __init__(
        self,
        scheduler_file: object = None,
        worker_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if os.environ.get("SLURM_PROCID", "0") != "0":
            sys.exit(0)
        options = {**(worker_options or {}), **options}
        options.setdefault("threads_per_worker", options.pop("nthreads", None))
        flags = [
            word
            for name in _AS_FLAGS & options.keys()
            for value in _each_of(options.pop(name))
            for word in (f"--{name.replace('_', '-')}", shlex.quote(str(value)))
        ]
        if flags:
            options["worker_extra_args"] = [*_each_of(options.get("worker_extra_args")), *flags]
        super().__init__("slurm", in_allocation=True, **options)


def _each_of(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
