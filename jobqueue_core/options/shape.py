"""How a job's cores are shared out among its workers."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass

from jobqueue_core.errors import ConfigError
from jobqueue_core.options.schema import STOCK_WORKER, JobOptions, WorkerOptions


@dataclass(frozen=True)
class Shape:
    processes: int
    threads: int | None
    """None if the job works it out from the cores that it is given."""


def shape_of(job: JobOptions, worker: WorkerOptions) -> Shape:
    asked, threads = worker.processes, worker.threads_per_worker
    if not worker.nanny and (asked or 1) > 1:
        raise ConfigError(f"processes={asked} needs nanny=True: Dask runs only one worker without.")
    if job.cores == "auto":
        return Shape(asked or 1, threads)
    cores = job.cores
    if asked:
        processes: int = asked
    elif not worker.nanny or worker.worker_command != STOCK_WORKER:
        processes = 1
    else:
        processes = max(1, cores // threads) if threads else _balanced(cores)
    needed = processes * (threads or 1)
    if needed > cores:
        raise ConfigError(
            f"{processes} processes of {threads or 1} threads need {needed} cores, but "
            f"cores={cores}. Set cores={needed}, or lower processes or threads_per_worker."
        )
    if threads is None and cores % processes:
        warnings.warn(
            f"cores={cores} does not divide among processes={processes}: "
            f"{cores % processes} of each job's cores will be unused.",
            stacklevel=2,
        )
    return Shape(processes, threads or cores // processes)


def _balanced(cores: int) -> int:
    """As many processes as threads in each, or a few more, with no core left over."""
    if cores <= 4:
        return cores
    return cores // max(n for n in range(1, math.isqrt(cores) + 1) if cores % n == 0)
