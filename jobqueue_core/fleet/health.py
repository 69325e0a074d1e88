"""When to stop submitting, and what to tell the user then."""

from __future__ import annotations

import logging

from jobqueue_core.errors import JobFailedError
from jobqueue_core.fleet.actions import Trouble
from jobqueue_core.fleet.policy import Waves
from jobqueue_core.fleet.roster import STAFFED, Job, Phase, Roster

START_FAILURES = 3
START_FAILURES_WHILE_OTHERS_START = 20
CANCELLATIONS = 3
CRASHES = 10
_MEMORY = 600
AFRESH = "No more jobs are submitted until the next scale() or adapt()."


class Health:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.forgive()

    def forgive(self) -> None:
        self.gave_up: Trouble | None = None
        self.held: Trouble | None = None
        self.unreplaced: Trouble | None = None
        self.held_jobs: list[Job] = []
        self._failures = 0
        self._gave_up_on_starts = False
        self._last_failure: Trouble | None = None
        self._proven = bool(self._roster.count(*STAFFED))
        self._cancellations = Waves(CANCELLATIONS)
        self._crashes = Waves(CRASHES)
        self._roster.all_clear("start", "held")

    @property
    def trouble(self) -> Trouble | None:
        return self.gave_up or self.held or self.unreplaced

    @property
    def may_submit(self) -> bool:
        return not self.gave_up and self._failures < START_FAILURES

    def give_up(self, trouble: Trouble) -> None:
        if not self.gave_up:
            self.gave_up = Trouble(trouble.error, f"{trouble.message}\n{AFRESH}", trouble.log_of)
            self._roster.report(logging.ERROR, self.gave_up.message, trouble.log_of)

    def connected(self, now: float) -> None:
        if self._gave_up_on_starts:  # Jobs can start after all.
            self.gave_up, self._gave_up_on_starts = None, False
        self._failures, self._proven = 0, True
        self._cancellations.forget_before(now - _MEMORY)
        self._crashes.forget_before(now - _MEMORY)
        self._roster.all_clear("start")

    def failed_to_start(self, job: Job, message: str, *, telling: bool = False) -> None:
        """A ``telling`` failure is enough by itself, unless such jobs have been seen to work."""
        self._failures += START_FAILURES if telling and not self._proven else 1
        if not telling and self._failures > 1:
            message += f" That makes {self._failures} in a row."
        self._last_failure = Trouble(JobFailedError, message, job.key)
        self._roster.warn_once("start", message, job.key)

    def cancelled_from_outside(self, job: Job, message: str, at: float) -> None:
        if self._cancellations.reached_with(at):
            message += (
                " That has happened repeatedly: it seems that somebody wants these jobs gone."
            )
            self.give_up(Trouble(JobFailedError, message, job.key))

    def crashed_early(self, job: Job, message: str, at: float) -> None:
        if self._crashes.reached_with(at):
            message += " Jobs keep ending within a minute of their start."
            self.give_up(Trouble(JobFailedError, message, job.key))

    def none_replaced(self) -> None:
        """With replace=False, whoever waits for the lost workers must hear of it."""
        ended = Trouble(JobFailedError, "Jobs have ended, and replace=False.")
        self.unreplaced = self._last_failure or ended

    def review(self) -> None:
        # One bad node fails jobs faster than good ones start them, so hear those out first.
        others_start = self._roster.count(Phase.STARTING)
        limit = START_FAILURES_WHILE_OTHERS_START if others_start else START_FAILURES
        if self._last_failure and self._failures >= limit and not self.gave_up:
            self.give_up(self._last_failure)
            self._gave_up_on_starts = True

    @property
    def queue_is_futile(self) -> bool:
        """The jobs that still wait would only fail as the others did."""
        return self._gave_up_on_starts and not self._proven
