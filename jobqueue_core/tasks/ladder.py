"""Where a task goes after a run that did not finish. None means that it fails.

``offers`` are those of the pools that the user has scaled or adapted. Each step asks for more than
the last, so every task comes to an end.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from jobqueue_core.tasks.needs import Alone, Needs, Offer, at_once

# A doubtful death is no fair trial, but only this often.
_DOUBTFUL_DEATHS = 3
# In case others keep getting in beside a task that should be alone.
_MOST_DEATHS = 10
# One crash is more often the node's doing than a task's.
_CRASHES_BEFORE_ALONE = 2


@dataclass(frozen=True, kw_only=True)
class Run:
    """One that was cut short."""

    offer: Offer
    """Of its worker."""
    company: Alone = Alone.NO
    """What it would have to have to itself, to be rid of the others that went with it."""
    deaths: int = 1
    """How many of its workers have now died."""
    is_doubtful: bool = False
    """Its worker was half full before it began, or may have been killed for another reason."""
    seconds: float = 0
    had_whole_job: bool = False


def after_memory(needs: Needs, run: Run, offers: Collection[Offer]) -> Needs | None:
    alone = needs._replace(alone=max(needs.alone, run.company, Alone.WORKER))
    if run.company and run.deaths < _MOST_DEATHS:
        return alone
    if math.isfinite(run.offer.memory):
        larger = alone._replace(memory=int(run.offer.memory) + 1)
        if any(at_once(larger, offer) for offer in offers):
            return larger
    was_fair = needs.alone and not run.is_doubtful
    return None if was_fair or run.deaths >= _DOUBTFUL_DEATHS else alone


def after_crash(needs: Needs, run: Run, allowed_failures: int) -> Needs | None:
    """The worker died for another reason, or for none that is known."""
    if run.deaths > allowed_failures + (_MOST_DEATHS if run.company else 0):
        return None
    if run.deaths >= min(_CRASHES_BEFORE_ALONE, allowed_failures):
        return needs._replace(alone=max(needs.alone, run.company, Alone.WORKER))
    return needs


def after_walltime(needs: Needs, run: Run, offers: Collection[Offer]) -> Needs | None:
    longer = needs._replace(walltime=run.offer.walltime, seconds=2 * run.seconds)
    if any(at_once(longer, offer) for offer in offers):
        return longer
    if run.had_whole_job or math.isinf(needs.seconds):
        return None
    # It began late. It gets a job with twice as much time left, and after that a new one.
    return needs._replace(seconds=math.inf if needs.seconds else max(1, 2 * run.seconds))
