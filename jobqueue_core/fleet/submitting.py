"""Getting jobs into the queue: array sizes, retries, and submissions whose fate is unknown.

A submit command that gives no answer may still have made its jobs. Nothing else is submitted
until two searches by its tag have found nothing. It is then revoked, and searched for twice more
as an *unconfirmed* submission, so that jobs which turn up late are cancelled.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass

from jobqueue_core.fleet.actions import Accepted, Forget, Rejected, Revoke, Search, Submit, ids_in
from jobqueue_core.fleet.counters import Backoff
from jobqueue_core.fleet.early import EarlyJobs
from jobqueue_core.fleet.failures import FailureTracker
from jobqueue_core.fleet.job import Job, Submission
from jobqueue_core.fleet.nodes import NodeTracker
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.model import Failure, JobState

_SECONDS_BETWEEN_SEARCHES = 3
_SEARCHES_WHILE_UNCONFIRMED = 2
_FAILED_SEARCHES_BEFORE_MOVING_ON = 8
# After a limit has halved the array size, this many accepted arrays double it again.
_SUCCESSES_BEFORE_DOUBLING = 2


@dataclass
class _Unconfirmed:
    """A revoked submission that may yet appear in the queue."""

    submission: Submission
    search_at: float
    searches_left: int = _SEARCHES_WHILE_UNCONFIRMED


class Submitter:
    """Makes one submission at a time, and enters its jobs in the table."""

    def __init__(
        self,
        pool_id: str,
        policy: Policy,
        table: JobTable,
        outbox: Outbox,
        failures: FailureTracker,
        nodes: NodeTracker,
        early: EarlyJobs,
    ) -> None:
        self._pool_id, self._policy = pool_id, policy
        self._table, self._outbox, self._failures = table, outbox, failures
        self._nodes, self._early = nodes, early
        self._serial = 0
        self._array_size = self._largest_array = policy.max_array_size
        self._has_made_an_array = False
        self._array_refusal = ""
        """The words with which an array was refused, while a plain job is tried in its place."""
        self._successes = 0
        self._unconfirmed: dict[str, _Unconfirmed] = {}
        self._pending_needs_search = False
        self._searched_in_vain = False
        self._closing = False
        self.backoff = Backoff()
        self.search_backoff = Backoff()
        self.pending: Submission | None = None
        """The submission whose ids we do not have yet."""

    @property
    def unresolved(self) -> bool:
        """Whether there may be jobs that the table lacks."""
        return bool(self.pending or self._unconfirmed)

    def submit(self, jobs: int, walltime: int | None, now: float) -> Submit | None:
        if self.pending or not self.backoff.ready(now):
            return None
        self._serial += 1
        tag = f"{self._pool_id}-{self._serial}"
        size = 1 if self._array_refusal else min(jobs, self._array_size)
        self.pending = Submission(tag, size, now, self._nodes.excluded(now), walltime)
        self._early.expect(self.pending)
        return Submit(tag, size, self.pending.excluded_nodes, walltime)

    def target_reached(self) -> None:
        self._array_size = self._largest_array
        self._outbox.all_clear("limit")

    def submitted(self, answer: Accepted | Rejected, now: float) -> None:
        if isinstance(answer, Accepted):
            self._accept(answer, now)
        elif answer.failure is Failure.LIMIT:
            self._met_limit(answer, now)
        elif answer.failure is Failure.OUTAGE:
            self._met_outage(answer, now)
        else:
            self._met_refusal(answer, now)

    def search(self, now: float) -> Search | None:
        if not self.search_backoff.ready(now):
            return None
        if self.pending and self._pending_needs_search:
            return Search(self.pending.tag, self.pending.size)
        for unconfirmed in self._unconfirmed.values():
            if now >= unconfirmed.search_at:
                return Search(unconfirmed.submission.tag, unconfirmed.submission.size)
        return None

    def searched(self, tag: str, answer: Accepted | Rejected | None, now: float) -> None:
        """``answer`` is None if the batch scheduler is sure that it has no such job."""
        if isinstance(answer, Rejected) and not answer.stray_ids:
            self._search_failed(tag, now)
            return
        self.search_backoff.reset()
        found = ids_in(answer)
        if unconfirmed := self._unconfirmed.get(tag):
            unconfirmed.searches_left -= 1
            unconfirmed.search_at = now + self._policy.poll_interval
            if found or not unconfirmed.searches_left:
                del self._unconfirmed[tag]
                self._cancel_strays(unconfirmed.submission, found, now)
        elif isinstance(answer, Accepted):
            self._outbox.report(logging.INFO, f"Found job {found[0]} by its tag {tag}.")
            self._accept(answer, now)
        elif found:
            self._drop_pending(found, now)
        elif not self._searched_in_vain:
            # A scheduler that wakes up can answer the search before it gets to the submission.
            self._searched_in_vain = True
            self.search_backoff.ready_at = now + _SECONDS_BETWEEN_SEARCHES
        elif self._closing:
            self._drop_pending((), now)
        else:
            self._leave_unconfirmed(now)

    def close(self, now: float) -> None:
        """Search once more for each unconfirmed submission, at once."""
        self._closing = True
        self.search_backoff.reset()
        for unconfirmed in self._unconfirmed.values():
            unconfirmed.search_at, unconfirmed.searches_left = now, 1

    def _met_refusal(self, answer: Rejected, now: float) -> None:
        """Before it is believed, the job is tried without what we added to the user's request."""
        submission = self._drop_pending(answer.stray_ids, now)
        if not answer.sent:
            self._failures.refused(answer.message, now)
        elif submission.excluded_nodes:
            self._nodes.stop_excluding(now)
        elif submission.size > 1 and not self._has_made_an_array:
            self._array_refusal = answer.message
        else:
            self._array_refusal = ""
            self._failures.refused(f"The job was refused. {answer.message}", now)

    def _met_limit(self, answer: Rejected, now: float) -> None:
        size = self._drop_pending(answer.stray_ids, now).size
        self._successes = 0
        if size > 1:
            # The limit may be on an array's size or on jobs in all. A smaller array serves both.
            self._array_size = size // 2
        else:
            self.backoff.fail(now)
            message = f"The scheduler takes no more jobs for now; retrying. {answer.message}"
            self._outbox.warn_once("limit", message)

    def _met_outage(self, answer: Rejected, now: float) -> None:
        self.backoff.fail(now)
        if not answer.bug:
            what = "The scheduler does not answer" if answer.sent else "No job can be submitted"
            self._outbox.warn_once("outage", f"{what}; retrying. {answer.message}")
        if self._policy.can_search and answer.sent and not answer.stray_ids:
            self._pending_needs_search, self._searched_in_vain = True, False
        else:
            self._drop_pending(answer.stray_ids, now)

    def _search_failed(self, tag: str, now: float) -> None:
        self.search_backoff.fail(now)
        is_working = any(job.workers for job in self._early.started)  # It would lose its results.
        if unconfirmed := self._unconfirmed.get(tag):
            unconfirmed.search_at = now + self._policy.poll_interval
        elif self.search_backoff.failures >= _FAILED_SEARCHES_BEFORE_MOVING_ON and not is_working:
            self._leave_unconfirmed(now)

    def _accept(self, answer: Accepted, now: float) -> None:
        submission = self._take_pending()
        self._early.accepted()
        submission.array_id = answer.array_id
        for index, job_id in enumerate(answer.element_ids, 1):
            self._table.add(Job(job_id, submission, index, now))
        self.backoff.reset()
        self._outbox.all_clear("outage")
        self._nodes.submitted(submission)
        self._has_made_an_array |= submission.size > 1
        if self._array_refusal:
            message = f"An array was refused, so jobs go one by one. {self._array_refusal}"
            self._outbox.report(logging.WARNING, f"{message}\nSet arrays=False to silence this.")
            self._array_refusal, self._array_size, self._largest_array = "", 1, 1
        self._successes += 1
        if self._successes % _SUCCESSES_BEFORE_DOUBLING == 0:
            self._array_size = min(2 * self._array_size, self._largest_array)
        _replay_backlog(submission)

    def _take_pending(self) -> Submission:
        submission, self.pending = self.pending, None
        assert submission
        self._pending_needs_search = False
        return submission

    def _revoke_pending(self, now: float) -> Submission:
        submission = self._take_pending()
        self._early.given_up(now)
        self._outbox.put(Revoke(submission.tag))
        _replay_backlog(submission)
        return submission

    def _leave_unconfirmed(self, now: float) -> None:
        submission = self._revoke_pending(now)
        search_at = now + self._policy.poll_interval
        self._unconfirmed[submission.tag] = _Unconfirmed(submission, search_at)

    def _drop_pending(self, stray_ids: tuple[str, ...], now: float) -> Submission:
        submission = self._revoke_pending(now)
        self._cancel_strays(submission, stray_ids, now)
        return submission

    def _cancel_strays(self, submission: Submission, job_ids: tuple[str, ...], now: float) -> None:
        for index, job_id in enumerate(job_ids, 1):
            job = Job(job_id, submission, index, now)
            self._table.add(job)
            self._table.give_up(job, JobState.CANCELLED, "left by a failed submission", now)
        if not job_ids:
            self._outbox.put(Forget(submission.tag, submission.size))


def _replay_backlog(submission: Submission) -> None:
    backlog, submission.backlog = submission.backlog, []
    for deliver in backlog:
        deliver()
