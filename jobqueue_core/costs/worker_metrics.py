"""A worker plugin. It is sent as text, and runs where only Dask may be installed.

Dask's own metrics are samples, which would miss a short peak of memory. These are the kernel's.
"""

import resource
import sys
from typing import Any

from distributed import WorkerPlugin

CPU_SECONDS, PEAK_MEMORY = "jobqueue_cpu_seconds", "jobqueue_peak_memory"
_BYTES_PER_UNIT = 1 if sys.platform == "darwin" else 1024


class UsageMetrics(WorkerPlugin):
    """Adds two numbers to each heartbeat. They include the subprocesses that have ended."""

    def setup(self, worker: Any) -> None:
        worker.metrics |= {CPU_SECONDS: _cpu_seconds, PEAK_MEMORY: _peak_memory}


def _cpu_seconds(worker: object) -> float:
    return sum(usage.ru_utime + usage.ru_stime for usage in _own_and_childrens())


def _peak_memory(worker: object) -> int:
    own, child = (usage.ru_maxrss * _BYTES_PER_UNIT for usage in _own_and_childrens())
    # Even the smallest child starts out as large as its parent, so only a larger one is news.
    return own + child if child > own else own


def _own_and_childrens() -> list[resource.struct_rusage]:
    return [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
