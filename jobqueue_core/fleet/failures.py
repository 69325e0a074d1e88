"""What each kind of trouble leads to, and what the user is told then.

=========================================  ==================================================
Trouble                                    Answer
=========================================  ==================================================
Pre-emption, a requeue, a suspension, a    The job is replaced, and nothing is counted. These
node's failure, a time limit               never come here: see ``endings.py``
A limit, or an outage                      Retried without end: see ``submitting.py``
A refusal, a full disk or failed starts,   One warning, and retries with backoff. It stops
once a job of this pool has had a worker   after `PATIENCE` seconds of that with no worker
The same, while none has had one           It stops: at once, or at the third failed start
Cancellations from outside, early crashes  It stops, if there are many within ten minutes
=========================================  ==================================================

To add a reason to stop, give `FailureTracker` a method that calls `stop`, and call it from where
the failure is seen. Code outside the fleet, which sees tasks rather than jobs, calls `Fleet.stop`.
"""

from __future__ import annotations

import dataclasses
import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

from jobqueue_core.errors import JobFailedError, JobqueueError, SubmitError
from jobqueue_core.fleet.counters import Backoff, BurstCounter
from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.nodes import NodeTracker
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.states import HAS_WORKERS, Phase
from jobqueue_core.fleet.table import JobTable

STOPPED_UNTIL_SCALE = "No more jobs are submitted until the next scale() or adapt()."
PATIENCE = 3600
_TRYING_AGAIN = "Such jobs have worked before, so they are tried again for up to an hour."
# Most seconds between two retries of a refusal or a failed start, once jobs have worked.
_LONGEST_BACKOFF = 300

# It stops after this many failed starts in a row: on different nodes, if nodes can be excluded.
_START_FAILURES = 3
# One bad node fails jobs faster than good ones start them, so those are given more time.
_START_FAILURES_WHILE_OTHERS_START = 20
# What a conclusive failure counts for while another node can be tried, so that a second settles it.
_CONCLUSIVE_ON_ONE_NODE = 2
# It also stops after this many cancellations from outside,
_CANCELLATIONS = 3
# or this many jobs that end within a minute of their start.
_EARLY_CRASHES = 10
# Seconds for which a failure counts.
_REMEMBERED_FOR = 600


@dataclass(frozen=True)
class StopReason:
    """Why workers will not come. It is raised as ``error`` wherever the user waits."""

    error: type[JobqueueError]
    message: str
    log_of: str | None = None
    """The key of the job whose log explains it."""
    cancels_queued: bool = False
    """Whether the jobs that still wait would be of no more use than the others were."""


class _FailedStart(NamedTuple):
    """One of the failures of a pool that has never had a worker."""

    node: str
    conclusive: bool


class FailureTracker:
    """Counts failures, and decides when there have been too many."""

    def __init__(self, table: JobTable, outbox: Outbox, nodes: NodeTracker) -> None:
        self._table, self._outbox, self._nodes = table, outbox, nodes
        self._has_worked = False
        self.unpaid: StopReason | None = None
        """Set while the budget pays for no job. A new ``scale()`` does not change that."""
        self.reset()

    def reset(self) -> None:
        """Count from nothing again, as after a new ``scale()``."""
        self.stopped: StopReason | None = None
        self.held_jobs: list[Job] = []
        self._held: StopReason | None = None
        self._unreplaced: StopReason | None = None
        self._last_start_failure: StopReason | None = None
        self._cancellations = BurstCounter(_REMEMBERED_FOR)
        self._crashes = BurstCounter(_REMEMBERED_FOR)
        self._outbox.all_clear("held")
        self._jobs_can_start()

    @property
    def stop_reason(self) -> StopReason | None:
        """Why some workers will not come. Only `has_stopped` also ends all submitting."""
        return self.unpaid or self.stopped or self._held or self._unreplaced

    @property
    def has_stopped(self) -> bool:
        return bool(self.stopped or self.unpaid)

    def may_submit(self, now: float) -> bool:
        if self.stopped or not self._backoff.ready(now):
            return False
        return self._start_failures(now) < _START_FAILURES

    def stop(self, reason: StopReason) -> None:
        """Submit no more. The first reason is the one that stays."""
        if not self.stopped:
            message = f"{reason.message}\n{STOPPED_UNTIL_SCALE}"
            self.stopped = dataclasses.replace(reason, message=message)
            self._outbox.report(logging.ERROR, message, reason.log_of)
            self._nodes.excuse()

    def connected(self) -> None:
        if self._stopped_until_a_job_starts:
            self.stopped = None
        self._has_worked = True
        self._jobs_can_start()

    def refused(self, message: str, now: float) -> None:
        reason = StopReason(SubmitError, message)
        if self._has_worked:
            self._wait_out("refused", reason, now, now)
        else:
            self._stop_until_a_job_starts(reason)

    def failed_to_start(
        self, job: Job, reason: StopReason, now: float, *, conclusive: bool
    ) -> None:
        """A ``conclusive`` failure is enough by itself, unless another node can be tried."""
        self._last_start_failure = reason
        if self._has_worked:
            self._wait_out("start", reason, job.submission.at, now)
            return
        # If it ran on a node that it excluded, then to exclude nodes will not help.
        node = "" if job.node in job.submission.excluded_nodes else job.node
        self._failed_starts.append(_FailedStart(node, conclusive))
        if not conclusive and len(self._failed_starts) > 1:
            message = f"{reason.message} That makes {len(self._failed_starts)} in a row."
            self._last_start_failure = dataclasses.replace(reason, message=message)
        self.review(now)
        if not self.stopped:
            self._outbox.warn_once("start", reason.message, reason.log_of)

    def cancelled_from_outside(self, job: Job, message: str, at: float) -> None:
        if self._cancellations.add(at) >= _CANCELLATIONS:
            message += (
                " That has happened repeatedly: it seems that somebody wants these jobs gone."
            )
            # That a job which never ran has no log says nothing about the folder.
            log_of = None if job.started_at is None else job.key
            self.stop(StopReason(JobFailedError, message, log_of))

    def crashed_early(self, job: Job, message: str, at: float) -> None:
        if self._crashes.add(at) >= _EARLY_CRASHES:
            message += " Jobs keep ending within a minute of their start."
            self.stop(StopReason(JobFailedError, message, job.key))

    def excuse_crash(self) -> None:
        del self._crashes.times[-1:]

    def held(self, jobs: list[Job]) -> None:
        """These are now all the held jobs. They stay queued, in case somebody releases them."""
        self.held_jobs, self._held = jobs, None
        if not jobs or not jobs[0].status:
            self._outbox.all_clear("held")
            return
        others = f", like {len(jobs) - 1} more," if len(jobs) > 1 else ""
        message = (
            f"Job {jobs[0].id}{others} is held, and will not start until somebody "
            f"releases it: {jobs[0].status.reason or 'the scheduler gives no reason'}"
        )
        self._held = StopReason(JobFailedError, message)
        self._outbox.warn_once("held", message)

    def not_replaced(self) -> None:
        """With replace=False, whoever waits for the lost workers must hear of it."""
        ended = StopReason(JobFailedError, "Jobs have ended, and replace=False.")
        self._unreplaced = self._last_start_failure or ended

    def review(self, now: float) -> None:
        """Stop if too many starts have failed, and none has worked."""
        others_start = self._table.count(Phase.STARTING)
        limit = _START_FAILURES_WHILE_OTHERS_START if others_start else _START_FAILURES
        if self._last_start_failure and not self.stopped and self._start_failures(now) >= limit:
            reason = dataclasses.replace(self._last_start_failure, cancels_queued=True)
            self._stop_until_a_job_starts(reason)

    def _jobs_can_start(self) -> None:
        self._stopped_until_a_job_starts = False
        self._failed_starts: list[_FailedStart] = []
        self._backoff = Backoff(_LONGEST_BACKOFF)
        self._trouble_since = self._trouble_at = -math.inf
        self._outbox.all_clear("start", "refused")

    def _stop_until_a_job_starts(self, reason: StopReason) -> None:
        if not self.stopped:
            self.stop(reason)
            self._stopped_until_a_job_starts = True

    def _start_failures(self, now: float) -> int:
        """While there are other nodes to try, all failures on one node count once."""
        by_node: dict[str, int] = {}
        others = 0
        for node, conclusive in self._failed_starts:
            if node and self._nodes.can_exclude(now):
                by_node[node] = _CONCLUSIVE_ON_ONE_NODE if conclusive else 1
            else:
                others += _START_FAILURES if conclusive else 1
        return sum(by_node.values()) + others

    def _wait_out(self, topic: str, reason: StopReason, tried_at: float, now: float) -> None:
        # By when it was tried, so that a long wait in the queue does not end a run of failures.
        if tried_at - self._trouble_at >= _REMEMBERED_FOR:
            self._jobs_can_start()
        if not self._backoff.failures or self._table.count(*HAS_WORKERS):
            self._trouble_since = now
        # What was tried before the latest pause ended has only met the same trouble.
        if self._backoff.ready(tried_at):
            self._backoff.fail(now)
        self._trouble_at = now
        if now - self._trouble_since >= PATIENCE and self._backoff.failures >= _START_FAILURES:
            message = f"{reason.message}\nThat has gone on for an hour."
            self._stop_until_a_job_starts(dataclasses.replace(reason, message=message))
        else:
            self._outbox.warn_once(topic, f"{reason.message}\n{_TRYING_AGAIN}", reason.log_of)
