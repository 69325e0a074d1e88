"""Turns amounts of workers, cores or memory into whole jobs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jobqueue_core.batch.blueprint import Blueprint
from jobqueue_core.errors import ConfigError
from jobqueue_core.fleet.policy import MAX_JOBS
from jobqueue_core.options.units import parse_memory

UNITS = ("workers", "jobs", "cores", "memory")


@dataclass(frozen=True)
class Amounts:
    blueprint: Blueprint

    def at_least(self, amounts: Mapping[str, Any]) -> int:
        """The fewest jobs that give each amount, by unit."""
        jobs = max((self._in_jobs(unit, amount) for unit, amount in amounts.items()), default=0)
        if jobs > MAX_JOBS:
            raise ConfigError(f"That is {jobs:.0f} jobs, and a cluster holds at most {MAX_JOBS}.")
        return math.ceil(jobs)

    def at_most(self, amounts: Mapping[str, Any]) -> float:
        """The most jobs that exceed no amount. It may be infinite."""
        most = math.inf
        for unit, amount in amounts.items():
            jobs = self._in_jobs(unit, amount)
            if 0 < jobs < 1:
                raise ConfigError(f"A maximum of {amount!r} {unit} is less than one job.")
            most = min(most, jobs if math.isinf(jobs) else math.floor(jobs))
        return most

    def _in_jobs(self, unit: str, amount: Any) -> float:
        job = self.blueprint.job()
        per_job = {
            "workers": self.blueprint.shape.workers,
            "jobs": 1,
            "cores": None if self.blueprint.settings.job.auto_cores else job.cores,
            "memory": job.memory,
        }[unit]
        if per_job is None:
            raise ConfigError(f"To scale by {unit}, give the cluster a fixed {unit}= for each job.")
        if unit == "memory" and amount not in (0, math.inf):
            try:
                amount = parse_memory(amount)
            except ValueError as problem:
                raise ConfigError(f"Cannot scale to memory={amount!r}: {problem}.") from None
        if (
            isinstance(amount, bool)
            or not isinstance(amount, numbers.Real)
            or not float(amount) >= 0
        ):
            raise ConfigError(f"Cannot scale to {amount!r} {unit}: give a number, zero or more.")
        return float(amount) / per_job / (job.nodes if unit in ("cores", "memory") else 1)
