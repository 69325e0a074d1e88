"""Has Dask copy the results of leaving workers to those that stay, a batch of jobs at a time.

Each call of ``retire_workers`` visits every result of every worker that is still retiring, in one
turn of the event loop. A call for each job would take a time that grows with the square of their
number, and one call for all would hold up the loop for seconds.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler

_RESULTS_PER_BATCH = 1000
# Seconds for which a batch waits for the other jobs that leave at the same time.
_GATHERED_FOR = 0.05
# Seconds for which it waits for the batch before, whose results may be large or its workers frozen.
_LONGEST_TURN = 2
# Turns are cut short so that no job waits for more than this fraction of the time that it has.
_WAITING_SHARE = 0.25


@dataclass(eq=False)
class Batch:
    """The workers of one call."""

    addresses: set[str] = field(default_factory=set)
    results: int = 0
    has_begun: bool = False
    ended: asyncio.Future[None] = field(default_factory=asyncio.Future)
    """Done once all have been copied, or cannot be, or their workers have gone."""


class Retiring:
    """Gathers the workers that are to retire, and makes the calls."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._waiting: deque[Batch] = deque()
        self._turn: float = _LONGEST_TURN
        self._caller: asyncio.Future[None] | None = None

    def copy_from(self, addresses: Iterable[str], results: int, seconds_left: float) -> Batch:
        if not self._waiting or self._waiting[-1].results >= _RESULTS_PER_BATCH:
            self._waiting.append(Batch())
        batch = self._waiting[-1]
        batch.addresses.update(addresses)
        batch.results += results
        if self._caller is None or self._caller.done():
            self._caller = asyncio.ensure_future(self._call_in_turn())
        self._turn = min(self._turn, _WAITING_SHARE * seconds_left / len(self._waiting))
        return batch

    async def _call_in_turn(self) -> None:
        while self._waiting:
            await asyncio.sleep(_GATHERED_FOR)
            batch = self._waiting.popleft()
            self._begin(batch)
            if batch.results >= _RESULTS_PER_BATCH:
                await asyncio.wait([batch.ended], timeout=self._turn)
        self._turn = _LONGEST_TURN

    def _begin(self, batch: Batch) -> None:
        def on_end(call: asyncio.Future[Any]) -> None:
            if not call.cancelled():
                call.exception()  # The callers look at where the results are, whatever happened.
            batch.ended.set_result(None)

        batch.has_begun = True
        addresses = list(batch.addresses)
        call = self._scheduler.retire_workers(addresses, close_workers=False, remove=False)
        asyncio.ensure_future(call).add_done_callback(on_end)
