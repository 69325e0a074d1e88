"""Asks for a longer scheduler_job after one that was too short for any task to finish.

The workers' jobs end with it, so it must cover their wait in the queue and then the longest task.
No batch scheduler tells every limit, so the walltimes are tried from the longest down.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# Grid Engine lets a job that is too long for every queue wait for ever. So an untried walltime may
# wait for this many times the last wait, and for the last walltime up to these seconds.
_TIMES_THE_LAST_WAIT, _MOST_EXTRA_WAIT = 4, 3600


class Walltimes(NamedTuple):
    """What a job may ask for, in seconds."""

    untried: Sequence[float] = ()
    proven: float | None = None
    """The longest that has run. None stands for what the options say."""
    patience: float = 0
    """For how long an untried one may wait in the queue."""

    @classmethod
    def of(cls, job: Mapping[str, Any]) -> Walltimes:
        return cls(**job.get("walltimes", {}))

    @property
    def first(self) -> float | None:
        return self.untried[0] if self.untried else self.proven

    def below(self, seconds: float) -> Walltimes:
        return self._replace(untried=[each for each in self.untried if each < seconds])


def finished_in(status: Mapping[str, Any]) -> int:
    return int(status.get("done", 0) + status.get("failed", 0))


def walltimes_after(
    job: Mapping[str, Any], status: Mapping[str, Any], *, runs_to_its_end: bool
) -> Walltimes:
    """For the job that follows this one. ``status`` is its owner's latest."""
    own, last = Walltimes.of(job), job.get("walltime")
    if "started_at" not in job:
        return own
    has_progress = finished_in(status) > job.get("done", 0)
    if has_progress or not (last and runs_to_its_end) or "notice_at" in job:
        return Walltimes(proven=own.first)
    longest = 2 * max(last, status.get("workers_walltime", 0))
    untried = [math.ceil(longest / 2**n) for n in range(math.ceil(math.log2(longest / last)))]
    patience = _TIMES_THE_LAST_WAIT * job.get("queue_seconds", 0) + min(last, _MOST_EXTRA_WAIT)
    return Walltimes(untried, own.first, patience)
