"""Which nodes have failed jobs, so that later jobs of all pools are kept off them."""

from __future__ import annotations

import logging
import math
from collections import deque
from dataclasses import dataclass, field

from jobqueue_core.fleet.job import Job, Submission
from jobqueue_core.fleet.outbox import Outbox
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.fleet.states import HAS_WORKERS, Phase
from jobqueue_core.fleet.table import JobTable
from jobqueue_core.model import JobState

# Seconds for which a failure counts against a node. Sites repair them.
_REMEMBERED_FOR = 3600
# If more than these fail, the cause is not in the nodes.
_MOST_EXCLUDED = 20
# Seconds for which no node is excluded, once that has left no node to run on.
_PAUSE = 600
# The same if it took an hour to find that out. It outlasts the patience with failing jobs.
_PAUSE_AFTER_A_WAIT = 7200


@dataclass
class _Record:
    """The failures on one node."""

    suspicion: float
    """At 1, it is excluded."""
    at: float
    witness: object
    """The tracker of the pool that saw the latest."""


@dataclass
class Nodes:
    """What the pools of one cluster have learned of its nodes."""

    failing: dict[str, _Record] = field(default_factory=dict)


class NodeTracker:
    """Keeps one pool's jobs off failing nodes, until the batch scheduler says that none is left."""

    def __init__(self, policy: Policy, table: JobTable, outbox: Outbox, nodes: Nodes) -> None:
        self._policy, self._table, self._outbox, self._nodes = policy, table, outbox, nodes
        self._seen: set[str] = set()
        self._excluding: deque[Submission] = deque()
        self._paused_until = self._ignored_before = -math.inf

    def reset(self) -> None:
        self._paused_until = -math.inf

    def excuse(self) -> None:
        """A pool that had to stop has failed for a cause of its own, and not for the nodes'."""
        failing = self._nodes.failing
        for node in [node for node, record in failing.items() if record.witness is self]:
            del failing[node]

    def forgive(self, node: str) -> None:
        self._nodes.failing.pop(node, None)

    def can_exclude(self, now: float) -> bool:
        return self._policy.can_exclude and now >= self._paused_until

    def excluded(self, now: float) -> tuple[str, ...]:
        since, records = max(now - _REMEMBERED_FOR, self._ignored_before), self._nodes.failing
        nodes = [node for node, each in records.items() if each.suspicion >= 1 and each.at > since]
        return tuple(nodes[-_MOST_EXCLUDED:]) if self.can_exclude(now) else ()

    def seen(self, job: Job, node: str) -> None:
        if node:
            job.node = node
            self._seen.add(node)

    def worked(self, job: Job) -> None:
        self._paused_until = -math.inf
        if (record := self._nodes.failing.get(job.node)) and record.at < job.submission.at:
            del self._nodes.failing[job.node]

    def failed(self, job: Job, now: float, suspicion: float = 1) -> bool:
        """Count a failure against a job's node, and say whether later jobs will now avoid it."""
        if not job.node:
            return False
        if any(
            other.node == job.node and other.workers for other in self._table.in_phase(*HAS_WORKERS)
        ):
            return False
        was_excluded = job.node in self.excluded(now)
        earlier = self._nodes.failing.pop(job.node, None)
        if earlier and now - earlier.at < _REMEMBERED_FOR:
            suspicion += earlier.suspicion
        self._nodes.failing[job.node] = _Record(suspicion, now, self)
        return job.node in self.excluded(now) and not was_excluded

    def submitted(self, submission: Submission) -> None:
        if submission.excluded_nodes:
            self._excluding.append(submission)

    def stop_excluding(self, now: float, seconds: float = _PAUSE) -> None:
        if self.can_exclude(now):
            message = "No other node can run the jobs, so none is avoided any longer."
            self._outbox.report(logging.INFO, message)
        self._ignored_before, self._paused_until = now, now + seconds

    def review(self, now: float) -> None:
        """Some schedulers accept a job that excludes every node which could run it.

        That looks just like a busy queue. So such a job is given up only once its exclusions are
        out of date, and if there has been no sign of another node by then.
        """
        while self._excluding and now - self._excluding[0].at >= _REMEMBERED_FOR:
            submission = self._excluding.popleft()
            if self._seen.difference(submission.excluded_nodes):
                continue
            jobs = [j for j in self._table.in_phase(Phase.QUEUED) if j.submission is submission]
            if jobs and not any(job.status and job.status.expected_start for job in jobs):
                self.stop_excluding(now, _PAUSE_AFTER_A_WAIT)
                for job in jobs:
                    self._table.give_up(job, JobState.CANCELLED, "found no other node", now)
