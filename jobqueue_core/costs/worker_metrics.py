"""A worker plugin. It is sent as text, and runs where only Dask may be installed.

Dask's own metrics are samples of one process, which miss a short peak of memory and all programs
that tasks start. These are the kernel's own peaks.
"""

import contextlib
import multiprocessing
import os
import re
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dask.utils import key_split
from distributed import WorkerPlugin

METRIC = "jobqueue"
_BYTES_PER_UNIT = 1 if sys.platform == "darwin" else 1024
# A peak that has grown by this factor is sent at once.
_WORTH_SENDING = 1.05
# Seconds between the looks for programs that tasks have left running, however short the tasks.
_BETWEEN_LOOKS = 0.05
# A task that takes fewer seconds is left to the next heartbeat, unless its kind is new.
_TRIVIAL = 0.02
# Counting shared pages may take one part in this many of the time.
_PAUSE_PER_COUNT = 50
_KINDS_KEPT = 20


class UsageMetrics(WorkerPlugin):
    """Adds its figures to each heartbeat."""

    def setup(self, worker: Any) -> None:
        self._worker, self._peak, self._sent, self._looked_at = worker, 0, 0, 0.0
        self._next_count = 0.0
        self._kinds: dict[str, int] = {}
        """For each kind of task, the most that was held while one ran."""
        nanny = multiprocessing.parent_process()
        helpers = {nanny.pid, os.getppid()} if nanny else set()  # The second is any fork server.
        self._constants = {
            "helpers": sum(map(_peak_of, helpers)),
            "granted": os.environ.get("JOBQUEUE_GRANTED", ""),
        }
        worker.metrics[METRIC] = self._figures
        self._figures(worker)  # What it has taken to start is no task's doing.

    def transition(self, key: Any, start: str, finish: str, **details: Any) -> None:
        """The cluster may close before the next heartbeat. This overtakes the task's result."""
        if start not in ("executing", "long-running"):
            return
        for step in self._worker.state.tasks[key].startstops[-1:]:
            is_trivial = step["action"] == "compute" and step["stop"] - step["start"] < _TRIVIAL
            if is_trivial and key_split(key) in self._kinds:
                return
        is_due = time.monotonic() > self._looked_at + _BETWEEN_LOOKS
        is_unsent = self._peak > _WORTH_SENDING * self._sent  # A heartbeat may have just seen it.
        if is_due or is_unsent or own_peak_memory() > self._peak:
            before = self._kinds.get(key_split(key), 0)
            figures = self._figures(self._worker, key)
            is_news = self._kinds.get(key_split(key), 0) > _WORTH_SENDING * before
            if is_news or self._peak > _WORTH_SENDING * self._sent:
                self._sent = self._peak
                self._worker.log_event(METRIC, figures)

    def _peak_of_programs(self) -> int:
        """Forked processes share pages, which must count once. To find that out can take long."""
        if not _has_children():
            return 0
        programs, began = list(_descendants(os.getpid())), time.monotonic()
        together = 0
        if len(programs) > 1 and began >= self._next_count:
            together = sum(_bytes_of(pid, "smaps_rollup", b"Pss") for pid in programs)
            self._next_count = began + _PAUSE_PER_COUNT * (time.monotonic() - began)
        return max([together, *map(_peak_of, programs)])

    def _figures(self, worker: Any, *just_ended: Any) -> dict[str, Any]:
        self._looked_at = time.monotonic()
        own, ended = _own_and_childrens()
        programs, before = self._peak_of_programs(), self._peak
        self._peak = max(before, own.ru_maxrss * _BYTES_PER_UNIT + programs, own_peak_memory())
        if keys := [*just_ended, *worker.active_keys]:
            # A new peak was reached since the last look. Below that, there is only the present.
            held = (
                self._peak
                if self._peak > before
                else _bytes_of("self", "status", b"VmRSS") + programs
            )
            for kind in set(map(key_split, keys)):
                self._kinds[kind] = max(held, self._kinds.pop(kind, 0))
            for kind in list(self._kinds)[:-_KINDS_KEPT]:
                del self._kinds[kind]
        cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in (own, ended))
        return {
            "cpu_seconds": cpu_seconds,
            "peak": self._peak,
            "kinds": dict(self._kinds),
            **self._constants,
        }


def own_peak_memory() -> int:
    """Of this process, with the largest of its children that has ended."""
    own, child = (usage.ru_maxrss * _BYTES_PER_UNIT for usage in _own_and_childrens())
    # Even the smallest child starts out as large as its parent, so only a larger one is news.
    return own + child if child > own else own


def _own_and_childrens() -> list[resource.struct_rusage]:
    return [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # It collects none.
    except (ChildProcessError, AttributeError):  # Without that call, there is no /proc either.
        return False
    return True


def _descendants(pid: int) -> Iterator[int]:
    """psutil would visit every process of the node, at each heartbeat of each worker."""
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                for child in map(
                    int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split()
                ):
                    yield child
                    yield from _descendants(child)


def _peak_of(pid: int | None) -> int:
    return _bytes_of(pid, "status", b"VmHWM")


def _bytes_of(pid: int | str | None, file: str, name: bytes) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(name + rb":\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_bytes()):
            return int(found[1]) * 1024
    return 0
