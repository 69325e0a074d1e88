"""The numbers behind the decisions, and the small counters that apply them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

MAX_JOBS = 100_000
ENDED_JOBS_KEPT = 1000


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What one fleet is like. Times are in seconds."""

    workers_per_job: int = 1
    max_array_size: int = 1
    max_queued_jobs: int | None = None
    can_poll: bool = True
    can_search: bool = True
    poll_interval: float = 10
    startup_timeout: float = 600
    close_timeout: float = 30
    walltime: float | None = None
    replace: bool = True
    drain: bool = True
    drain_margin: float | None = None
    drain_stagger: float | None = None


@dataclass
class Backoff:
    """Waits of 1, 2, 4 ... 60 seconds after failures in a row."""

    failures: int = 0
    ready_at: float = -math.inf

    def fail(self, now: float) -> None:
        self.ready_at = now + min(60, 2 ** min(self.failures, 6))
        self.failures += 1

    def reset(self) -> None:
        self.failures, self.ready_at = 0, -math.inf

    def ready(self, now: float) -> bool:
        return now >= self.ready_at


@dataclass
class Waves:
    """Counts mishaps, taking those that strike together as one."""

    limit: int
    times: list[float] = field(default_factory=list)

    def reached_with(self, at: float) -> bool:
        if all(abs(at - earlier) > 2 for earlier in self.times):
            self.times.append(at)
        return len(self.times) >= self.limit

    def forget_before(self, at: float) -> None:
        self.times = [time for time in self.times if time >= at]
