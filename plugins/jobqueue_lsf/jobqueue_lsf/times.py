"""The times that bjobs prints."""

from __future__ import annotations

import re
from datetime import datetime, timezone

# bjobs prints times in its own zone and does not name it. It may run on another host.
IN_UTC = {"TZ": "UTC"}
# With the year come the seconds.
IN_FULL = {"LSB_DISPLAY_YEAR": "Y"}

# Not left to strptime, whose names follow the locale of the user's process.
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d))?"
_FORMS = (
    rf"(?P<month>{'|'.join(_MONTHS)}) +(?P<day>\d\d?) {_CLOCK}(?: (?P<year>\d{{4}}))?(?: [A-Z])?",
    rf"(?:(?P<year>\d{{4}})/)?(?P<month>\d\d)/(?P<day>\d\d)-{_CLOCK}",
)


def moment(text: str, now: datetime) -> datetime | None:
    """A time such as ``Dec 26 21:15`` or ``12/26-21:15:07``, in the year that is nearest."""
    parts = next(filter(None, (re.fullmatch(form, text, re.A) for form in _FORMS)), None)
    if not parts:
        return None
    month = _MONTHS.index(parts["month"]) + 1 if parts["month"] in _MONTHS else int(parts["month"])
    day, hour, minute, second = (int(parts[n] or 0) for n in ("day", "hour", "minute", "second"))
    candidates = []
    for year in [int(parts["year"])] if parts["year"] else range(now.year - 1, now.year + 2):
        try:
            candidates.append(datetime(year, month, day, hour, minute, second, 0, timezone.utc))
        except ValueError:
            continue
    return min(candidates, key=lambda candidate: abs(candidate - now), default=None)
