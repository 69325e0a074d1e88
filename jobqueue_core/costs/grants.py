"""Reads what a job says that it was granted."""

from __future__ import annotations

import re


def grant_in(variable: str) -> tuple[int, int]:
    """Cores and GPUs, from the ``$JOBQUEUE_GRANTED`` of a job's script. Zero is unknown."""
    numbers = re.fullmatch(r"([0-9]{1,9})\+([0-9]{1,9})", variable)
    return (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)
