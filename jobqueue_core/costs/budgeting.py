"""Keeps a live cluster to its ``max_core_hours``, and goes on when that is raised."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jobqueue_core.cluster.pool import Pool
from jobqueue_core.costs.budget import Budget
from jobqueue_core.errors import ConfigError, abbreviated
from jobqueue_core.host.clock import now
from jobqueue_core.options.fields import Limit, convert


class Budgeting:
    """Connects the fleets' `Budget` to the user."""

    def __init__(self, pools: Sequence[Pool], core_hours: float | None) -> None:
        self._pools = pools
        self._budget = Budget([pool.fleet for pool in pools], core_hours)

    @property
    def core_hours(self) -> float | None:
        return self._budget.core_hours

    def review(self, log: Callable[[int, str], None]) -> None:
        for report in self._budget.review(now()):
            log(report.level, report.message)

    def change(self, core_hours: object) -> None:
        try:
            limit = None if core_hours is None else convert(core_hours, Limit, ())
        except ValueError as problem:
            shown = abbreviated(core_hours)
            raise ConfigError(f"Cannot use max_core_hours={shown}: {problem}.") from None
        self._budget.set_limit(limit)
        for pool in self._pools:
            if pool.driver:
                pool.driver.workload.retry_unpaid_tasks()
            pool.wake()
