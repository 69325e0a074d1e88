"""Brings times from the clocks of nodes and of the batch scheduler to ours.

Either may be minutes off, or be read in the wrong time zone. So such a time is believed only if it
agrees with what we saw ourselves. If it does not, the difference is taken for that of the clocks.
"""

from __future__ import annotations

from jobqueue_core.model import Status

# Times come in whole seconds.
_ROUNDING = 2


def on_our_clock(at: float, earliest: float, latest: float) -> float:
    """The time of something that we know to have happened between two times of ours."""
    if earliest - _ROUNDING <= at <= latest + _ROUNDING:
        return max(earliest, min(at, latest))
    return latest


def clock_offset(status: Status, walltime: float | None, earliest: float, latest: float) -> float:
    """Seconds to add to the times in a status of a job that started between two times of ours."""
    if status.started_at:
        start = status.started_at.timestamp()
        return 0 if earliest - _ROUNDING <= start <= latest + _ROUNDING else latest - start
    if not (status.deadline and walltime):
        return 0
    # The site may have given it less time than it asked for, so an early deadline is believed while
    # it is possible at all. To believe a late one could cost the job's results.
    deadline, planned = status.deadline.timestamp(), latest + walltime
    return 0 if latest < deadline <= planned + _ROUNDING else planned - deadline
