"""How a job's cores are shared out among its workers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from jobqueue_core.errors import ConfigError
from jobqueue_core.model import JobSpec
from jobqueue_core.options.schema import STOCK_WORKER, WorkerOptions

_ONE_WORKER_PER_CORE_UP_TO = 4


@dataclass(frozen=True)
class Shape:
    """The workers of one job."""

    processes: int
    """On each node."""
    threads: int | None
    """None if the job works it out from the cores that it is given."""
    nodes: int
    resources: Mapping[str, float]
    """Of each worker."""

    @property
    def workers(self) -> int:
        return self.processes * self.nodes


def shape_of(job: JobSpec, worker: WorkerOptions, *, auto_cores: bool) -> Shape:
    processes, threads = _share_out(job, worker, auto_cores)
    # Another worker command, such as dask-cuda's, deals with the GPUs itself.
    gpus = job.gpus and worker.worker_command == STOCK_WORKER
    resources = {"GPU": max(1, job.gpus // processes)} if gpus else {}
    own = {str(name): float(amount) for name, amount in worker.resources.items()}
    return Shape(processes, threads, job.nodes, resources | own)


def _share_out(job: JobSpec, worker: WorkerOptions, auto_cores: bool) -> tuple[int, int | None]:
    asked, threads = worker.processes, worker.threads_per_worker
    if job.gpus and worker.nanny and worker.worker_command == STOCK_WORKER:
        asked = asked or job.gpus
    if not worker.nanny and (asked or 1) > 1:
        raise ConfigError(f"processes={asked} needs nanny=True: Dask runs only one worker without.")
    if auto_cores:
        return asked or 1, threads
    cores = job.cores
    if asked:
        processes: int = asked
    elif not worker.nanny or worker.worker_command != STOCK_WORKER:
        processes = 1
    else:
        processes = max(1, cores // threads) if threads else _balanced(cores)
    needed = processes * (threads or 1)
    if needed > cores and not threads:
        warnings.warn(
            f"{processes} processes will share cores={cores}. Set cores={needed} to give each one.",
            stacklevel=2,
        )
        return processes, 1
    if needed > cores:
        raise ConfigError(
            f"{processes} processes of {threads} threads need {needed} cores, but "
            f"cores={cores}. Set cores={needed}, or lower processes or threads_per_worker."
        )
    if threads is None and cores % processes:
        warnings.warn(
            f"cores={cores} does not divide among processes={processes}: "
            f"{cores % processes} of each job's cores will be unused.",
            stacklevel=2,
        )
    return processes, threads or cores // processes


def _balanced(cores: int) -> int:
    """As many processes as threads in each, or a few more, with no core left over."""
    if cores <= _ONE_WORKER_PER_CORE_UP_TO:
        return cores
    threads = max(n for n in range(1, math.isqrt(cores) + 1) if cores % n == 0)
    return cores // threads
