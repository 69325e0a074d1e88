"""Runs blocking calls off the event loop, one after another."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class Done:
    """What a method returns that has nothing to wait for, but that its caller may await."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class SerialExecutor:
    """A thread of our own, because Python's executors refuse work once it starts to exit."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, function: Callable[..., _Value], *arguments: Any) -> Future[_Value]:
        future: Future[_Value] = Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)
                except BaseException as error:  # It would end this thread, or the event loop.
                    future.set_exception(RuntimeError(repr(error)))

        self._calls.put(call)
        return future

    def run(self, function: Callable[..., _Value], *arguments: Any) -> asyncio.Future[_Value]:
        return asyncio.wrap_future(self.submit(function, *arguments))

    def wait_for(self, seconds: float, function: Callable[[], _Value]) -> _Value | None:
        """None if it takes longer, as on a file system that hangs. It may then still happen."""
        future = self.submit(function)
        return future.result() if wait([future], seconds).done else None

    def close(self) -> None:
        """The thread ends after the calls that it already has."""
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            with contextlib.suppress(RuntimeError):  # The loop may have closed meanwhile.
                call()
            del call  # Or it would keep its pool alive until the next one comes.
