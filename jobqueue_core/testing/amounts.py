"""Reads from submissions, without knowing the scheduler's flags, how much each one asks for.

One option is given a series of values. What all the submissions have in common is about something
else. Among what is left of each, there must be an amount that covers its value.
"""

from __future__ import annotations

import functools
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from jobqueue_core.options.units import parse_walltime

Reader = Callable[[str], float | None]
"""One way to understand an amount. It gives None for text that is none."""

_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
COUNTS = r"[0-9]+"
SIZES = rf"(?i){_NUMBER}(?: ?[kmgt]i?b?(?![a-z]))?"
TIMES = rf"(?:[0-9]+-)?[0-9]+(?::[0-9]+)+|(?:{_NUMBER}[dhms])+(?![a-z])|{_NUMBER}"


def distinctive(submissions: Mapping[float, str], pattern: str) -> dict[float, list[str]]:
    """For each value, the amounts in its submission, less those that every submission has."""
    found = {value: Counter(re.findall(pattern, text)) for value, text in submissions.items()}
    common = functools.reduce(operator.and_, found.values())
    return {value: list(amounts - common) for value, amounts in found.items()}


def unmet(
    amounts: Mapping[float, Sequence[str]], readers: Sequence[Reader], slack: float
) -> list[float]:
    """The values that no amount covers, by the one reader that leaves the fewest.

    A plugin may round up by a half, or by ``slack``. Any more is a wrong unit.
    """

    def is_met(value: float, read: Reader) -> bool:
        least, most = 0.999 * value, max(1.5 * value, value + slack)  # Decimals may be cut.
        return any(least <= (read(text) or 0) <= most for text in amounts[value])

    return min(([v for v in amounts if not is_met(v, read)] for read in readers), key=len)


def read_size(bare_unit: str, text: str) -> float:
    """``M`` and ``MB`` count as ``MiB``, as they do for nearly every scheduler."""
    number, unit = re.findall(r"([0-9.]+) ?(\w?)", text.lower())[0]
    return float(number) * 2.0 ** (10 * "bkmgt".index(unit or bare_unit))


def read_time(bare_forms: Sequence[str], text: str) -> float | None:
    try:
        if re.fullmatch(r"[0-9]+\.[0-9]*", text) and bare_forms:  # A fraction needs its unit.
            text += bare_forms[0].lower()
        walltime = parse_walltime(text, bare_forms)
    except (ValueError, OverflowError):
        return None
    return None if walltime is None else walltime.total_seconds()
