"""Two small counters of failures, which the parts of a fleet share."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

# One command or one event at the site reaches all of our jobs within this many seconds.
_SAME_BURST = 2


@dataclass
class Backoff:
    """Waits of 1, 2, 4 ... seconds after failures in a row."""

    longest: int = 60
    """Seconds. At a site's limit, one job is tried this often."""
    failures: int = 0
    ready_at: float = -math.inf

    def fail(self, now: float) -> None:
        doublings = min(self.failures, self.longest.bit_length())
        self.ready_at = now + min(self.longest, 2**doublings)
        self.failures += 1

    def reset(self) -> None:
        self.failures, self.ready_at = 0, -math.inf

    def ready(self, now: float) -> bool:
        return now >= self.ready_at


@dataclass
class BurstCounter:
    """Counts the failures of the last ``span`` seconds. Those that strike together are one."""

    span: float
    times: list[float] = field(default_factory=list)

    def add(self, at: float) -> int:
        """Note a failure, and return the count."""
        self.times = [earlier for earlier in self.times if at - earlier < self.span]
        if all(abs(at - earlier) > _SAME_BURST for earlier in self.times):
            self.times.append(at)
        return len(self.times)
