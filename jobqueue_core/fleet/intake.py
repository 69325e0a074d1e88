"""Getting jobs into the queue: batches, retries, and submissions whose fate is unknown."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from jobqueue_core.errors import SubmitError
from jobqueue_core.fleet.actions import Accepted, Forget, Rejected, Revoke, Search, Submit, Trouble
from jobqueue_core.fleet.health import Health
from jobqueue_core.fleet.policy import Backoff, Policy
from jobqueue_core.fleet.roster import Job, Phase, Roster, Submission
from jobqueue_core.model import Failure

_BETWEEN_SEARCHES = 3
_SEARCHES_FOR_A_GHOST = 2
_FAILED_SEARCHES_BEFORE_MOVING_ON = 8


@dataclass
class _Ghost:
    """A revoked submission that may yet appear in the queue."""

    submission: Submission
    search_at: float
    searches_left: int = _SEARCHES_FOR_A_GHOST


class Intake:
    def __init__(self, name: str, policy: Policy, roster: Roster, health: Health) -> None:
        self._name, self._policy, self._roster, self._health = name, policy, roster, health
        self._serial = 0
        self._batch = policy.max_array_size
        self._successes = 0
        self._ghosts: dict[str, _Ghost] = {}
        self._in_doubt = self._searched_in_vain = self._closing = False
        self.backoff = Backoff()
        self.search_backoff = Backoff()
        self.pending: Submission | None = None
        """The submission whose ids we do not have yet."""

    @property
    def unresolved(self) -> bool:
        return bool(self.pending or self._ghosts)

    def submit(self, jobs: int, now: float) -> Submit | None:
        if self.pending or not self.backoff.ready(now):
            return None
        self._serial += 1
        self.pending = Submission(f"{self._name}-{self._serial}", min(jobs, self._batch), now)
        return Submit(self.pending.tag, self.pending.size)

    def target_reached(self) -> None:
        self._batch = self._policy.max_array_size
        self._roster.all_clear("limit")

    def submitted(self, answer: Accepted | Rejected, now: float) -> None:
        submission = self.pending
        assert submission
        if isinstance(answer, Accepted):
            self._accept(answer, now)
        elif answer.failure is Failure.LIMIT:
            self._drop_pending(answer.stray_ids, now)
            self._successes = 0
            if submission.size > 1:
                # The limit may be on an array's size or on jobs in all. Less serves both.
                self._batch = submission.size // 2
            else:
                self.backoff.fail(now)
                message = f"The scheduler takes no more jobs for now; retrying. {answer.message}"
                self._roster.warn_once("limit", message)
        elif answer.failure is Failure.OUTAGE:
            self.backoff.fail(now)
            message = f"The scheduler does not answer; retrying. {answer.message}"
            self._roster.warn_once("outage", message)
            if self._policy.can_search and not answer.stray_ids:
                self._in_doubt, self._searched_in_vain = True, False
            else:
                self._drop_pending(answer.stray_ids, now)
        else:
            self._drop_pending(answer.stray_ids, now)
            self._health.give_up(Trouble(SubmitError, f"The job was refused. {answer.message}"))

    def search(self, now: float) -> Search | None:
        if self.search_backoff.ready(now):
            if self.pending and self._in_doubt:
                return Search(self.pending.tag, self.pending.size)
            for ghost in self._ghosts.values():
                if now >= ghost.search_at:
                    return Search(ghost.submission.tag, ghost.submission.size)
        return None

    def searched(self, tag: str, answer: Accepted | Rejected | None, now: float) -> None:
        """``answer`` is None if the scheduler is sure that it has no such job."""
        failed = isinstance(answer, Rejected) and not answer.stray_ids
        if failed:
            self.search_backoff.fail(now)
        else:
            self.search_backoff.reset()
        found = answer.job_ids if isinstance(answer, Accepted) else answer and answer.stray_ids
        if ghost := self._ghosts.get(tag):
            ghost.searches_left -= not failed
            ghost.search_at = now + self._policy.poll_interval
            if found or not ghost.searches_left:
                del self._ghosts[tag]
                self._cancel_strays(ghost.submission, found or (), now)
        elif isinstance(answer, Accepted):
            self._roster.report(logging.INFO, f"Found job {answer.job_ids[0]} by its tag {tag}.")
            self._accept(answer, now)
        elif found:
            self._drop_pending(found, now)
        elif not failed and not self._searched_in_vain:
            # A scheduler that wakes up can answer the search before it gets to the submission.
            self._searched_in_vain = True
            self.search_backoff.ready_at = now + _BETWEEN_SEARCHES
        elif not failed and self._closing:
            self._drop_pending((), now)
        elif not failed or self.search_backoff.failures >= _FAILED_SEARCHES_BEFORE_MOVING_ON:
            self._ghosts[tag] = _Ghost(self._revoke_pending(), now + self._policy.poll_interval)

    def close(self, now: float) -> None:
        """One more look for each ghost, at once."""
        self._closing = True
        self.search_backoff.reset()
        for ghost in self._ghosts.values():
            ghost.search_at, ghost.searches_left = now, 1

    def _accept(self, answer: Accepted, now: float) -> None:
        submission, self.pending, self._in_doubt = self.pending, None, False
        assert submission
        submission.array_id = answer.array_id
        for index, job_id in enumerate(answer.element_ids, 1):
            self._roster.add(Job(job_id, submission, index, now))
        self.backoff.reset()
        self._roster.all_clear("outage")
        self._successes += 1
        if self._successes % 2 == 0:
            self._batch = min(2 * self._batch, self._policy.max_array_size)
        self._replay(submission)

    def _revoke_pending(self) -> Submission:
        submission, self.pending, self._in_doubt = self.pending, None, False
        assert submission
        self._roster.outbox.append(Revoke(submission.tag))
        self._replay(submission)
        return submission

    def _drop_pending(self, stray_ids: tuple[str, ...], now: float) -> None:
        self._cancel_strays(self._revoke_pending(), stray_ids, now)

    def _cancel_strays(self, submission: Submission, job_ids: tuple[str, ...], now: float) -> None:
        for index, job_id in enumerate(job_ids, 1):
            job = Job(job_id, submission, index, now, Phase.CANCELLING)
            job.reason = "left by a failed submission"
            self._roster.add(job)
        if not job_ids:
            self._roster.outbox.append(Forget(submission.tag, submission.size))

    @staticmethod
    def _replay(submission: Submission) -> None:
        backlog, submission.backlog = submission.backlog, []
        for event in backlog:
            event()
