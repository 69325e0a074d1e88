"""Takes out of a worker and its nanny the waits and the polling that nobody needs.

This is sent as text, and runs where only Dask may be installed. It only saves time, so a Dask that
lacks one of these names does without.
"""

import contextlib
import inspect
import math
import threading
import time
from typing import Any

from distributed import NannyPlugin, WorkerPlugin
from tornado.ioloop import PeriodicCallback

# A worker that has had no task for these seconds looks at itself only every so many milliseconds.
# Its nanny goes on watching its memory as often as ever.
_IDLE_AFTER = 2
_WHILE_IDLE = {"memory_monitor": 1000, "monitor": 5000}
# A task of fewer seconds ends before the profiler could see it.
_TOO_SHORT_TO_SAMPLE = 0.001
# These messages are always small.
_ROUTINE = ("task-finished", "heartbeat_worker", "steal-response", "add-keys", "keep-alive")


class LessOverhead(WorkerPlugin):
    """Acts on the worker's whole process."""

    def setup(self, worker: Any) -> None:
        with contextlib.suppress(AttributeError, KeyError):
            _Polling(worker)
        with contextlib.suppress(AttributeError, ImportError):
            _measure_no_routine_messages()

    def teardown(self, worker: Any) -> None:
        """A worker that closes by itself waits 2 s for the thread that expects its nanny's word."""
        thread: Any
        for thread in threading.enumerate():
            if thread.name == "Nanny stop queue watch" and worker.status.name == "closing":
                with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
                    variables = inspect.getclosurevars(thread._target.func).nonlocals
                    variables["child_stop_q"].put({"op": "stop"})


def _measure_no_routine_messages() -> None:
    """Dask walks through each message, to see if another thread should serialize it."""
    from distributed.comm import utils

    module: Any = utils
    measure = module.safe_sizeof

    def safe_sizeof(message: Any, **keywords: Any) -> Any:
        parts = message if isinstance(message, list) else [message]
        is_routine = all(isinstance(part, dict) and part.get("op") in _ROUTINE for part in parts)
        return 0 if is_routine else measure(message, **keywords)

    module.safe_sizeof = safe_sizeof


class _Polling:
    """Dask's profiler wakes a worker 100 times a second, even if it has no task to look at."""

    def __init__(self, worker: Any) -> None:
        self._worker, callbacks = worker, worker.periodic_callbacks
        self._busy_at, self._slowed, self._last_took = time.monotonic(), False, math.inf
        self._usual = {n: callbacks[n].callback_time for n in _WHILE_IDLE if n in callbacks}
        self._profiler, each_second = callbacks.get("profile"), callbacks["find-missing"]
        execute, find_missing = worker.execute, each_second.callback
        self._has_work()  # Before anything is changed, in case Dask lacks a name.

        async def wake_and_execute(*args: Any, **keywords: Any) -> Any:
            self._wake(profile=self._last_took >= _TOO_SHORT_TO_SAMPLE)  # Or at the next review.
            event = await execute(*args, **keywords)
            start, stop = getattr(event, "start", None), getattr(event, "stop", None)
            self._last_took = stop - start if start and stop else math.inf
            return event

        def review() -> Any:
            self._review()
            return find_missing()

        worker.execute, each_second.callback = wake_and_execute, review
        if self._profiler:
            self._sample, self._profiler.callback = self._profiler.callback, self._sample_or_stop

    def _has_work(self) -> bool:
        state = self._worker.state
        return bool(state.executing or state.long_running or state.actors)

    def _sample_or_stop(self) -> None:
        if self._has_work():
            self._sample()
        else:
            self._profiler.stop()

    def _wake(self, *, profile: bool = True) -> None:
        self._busy_at = time.monotonic()
        if profile and self._profiler and not self._profiler.is_running():
            self._profiler.start()
        if self._slowed:
            self._set_intervals(slowed=False)

    def _review(self) -> None:
        worker = self._worker
        if self._has_work() or worker.state.in_flight_tasks or worker.status.name == "paused":
            self._wake()
        elif not self._slowed and time.monotonic() - self._busy_at >= _IDLE_AFTER:
            self._set_intervals(slowed=True)

    def _set_intervals(self, *, slowed: bool) -> None:
        self._slowed = slowed
        callbacks = self._worker.periodic_callbacks
        for name, usual in self._usual.items():
            # A new one, since one that is started again in the middle of its turn runs twice.
            if (old := callbacks[name]).is_running():
                old.stop()
                interval = max(usual, _WHILE_IDLE[name]) if slowed else usual
                callbacks[name] = PeriodicCallback(old.callback, interval)
                callbacks[name].start()


class LessInNanny(NannyPlugin):
    """A nanny measures its own CPU, disks and event loop, and nothing reads those figures."""

    def setup(self, nanny: Any) -> None:
        for name in ("monitor", "tick", "ticks", "shift_counters"):
            with contextlib.suppress(AttributeError, KeyError):
                nanny.periodic_callbacks.pop(name).stop()
