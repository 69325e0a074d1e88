"""A nanny preload. It is copied to the job's folder, and runs where only Dask may be installed."""

import contextlib
import os
from typing import Any


def dask_setup(nanny: Any) -> None:
    _pin_to_gpus(nanny)
    if __name__ != "jobqueue_preload":  # Dask's copies of one job's file would pile up.
        for path in (__file__, __spec__.cached or ""):
            with contextlib.suppress(OSError):
                os.remove(path)


def _pin_to_gpus(nanny: Any) -> None:
    """Give this nanny's worker its share of those that the job was given."""
    gpus, workers = map(int, os.environ.get("JOBQUEUE_GPUS_AND_WORKERS", "0 0").split())
    if gpus and workers > 1:
        given = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = given.split(",") if given else list(map(str, range(gpus)))
        number = int(str(nanny.name).rpartition("-")[2])
        nanny.env["CUDA_VISIBLE_DEVICES"] = ",".join(devices[number % len(devices) :: workers])
