"""When a job will start and end, from the times that qstat prints."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone
from email.utils import parsedate_to_datetime

# qstat prints times in its own zone and does not name it. It may run on another host.
IN_UTC = {"TZ": "UTC"}

# By default, a node reports the walltime that a job has used at least every two minutes.
_USAGE_LAG = timedelta(seconds=150)


def moment(value: object) -> datetime | None:
    """A time such as ``Sat Dec 26 21:15:17 2026``, or in seconds since the epoch."""
    try:
        if str(value).isdecimal():
            seconds = int(str(value))
            return datetime.fromtimestamp(seconds, timezone.utc) if seconds else None
        if not re.fullmatch(r"\w{3} \w{3} +\d+ \d+:\d+:\d+ [12]\d{3}", str(value), re.A):
            return None
        # qstat writes English in every locale, while strptime would follow this process's.
        return parsedate_to_datetime(f"{value} +0000")
    except (ValueError, OverflowError, OSError):
        return None


def duration(value: object) -> timedelta | None:
    """A span such as ``36:00:00``, or in seconds."""
    if clock := re.fullmatch(r"([0-9]{1,6}):([0-9]{2}):([0-9]{2})", str(value)):
        return timedelta(hours=int(clock[1]), minutes=int(clock[2]), seconds=int(clock[3]))
    if re.fullmatch(r"[0-9]{1,9}", str(value)):
        return timedelta(seconds=int(str(value)))
    return None


def deadline(
    start: datetime, limit: timedelta, *, elapsed: timedelta, used: timedelta | None
) -> datetime | None:
    """The start plus the limit, if the walltime that is charged agrees with the clock.

    They differ if the job has been suspended, which is not charged, if the site scales
    walltime, or if a wrapper around qstat ignored TZ. The sum would then be wrong.
    """
    if abs(elapsed - (used or timedelta())) > _USAGE_LAG:
        return None
    return after(start, limit)


def after(start: datetime, span: timedelta) -> datetime | None:
    """Their sum, unless it lies beyond the calendar."""
    try:
        return start + span
    except OverflowError:
        return None
