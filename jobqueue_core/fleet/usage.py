"""What each job has held, and for how long: the figures behind the bill and the budget.

A job's size is what the batch scheduler says, or else what its script says, or else what the pool's
jobs are expected to get. Its time is likewise the batch scheduler's if that tells. Otherwise it
counts from its start for as long as there are signs of it, however late we learn of its end.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

from jobqueue_core.fleet.job import Job
from jobqueue_core.fleet.policy import Policy
from jobqueue_core.model import JobState, Status

# A job that has lost its workers is taken to have ended with them, unless a poll shows it running
# within this many intervals after its time to exit.
_POLLS_TO_SHOW = 3
# Times from a later run, after a requeue, start more than these seconds after ours.
_SAME_RUN = 5
_GRANTS_REMEMBERED = 3


@dataclass
class Usage:
    """Totals over jobs."""

    submitted: int = 0
    started: int = 0
    failed: int = 0
    seconds_queued: float = 0
    core_seconds: float = 0
    gpu_seconds: float = 0
    longest_wait: float = 0
    longest_run: float = 0


class UsageTracker:
    """Adds up one fleet's jobs. What it learns after a job has ended still corrects the totals."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._of_ended = Usage()
        self.largest_grant: int | None = None
        """In cores. None until a job has shown its size."""
        self._latest: deque[Job] = deque(maxlen=_GRANTS_REMEMBERED)

    @property
    def expected_cores(self) -> int:
        """What the next job will be granted, as far as is known."""
        return max([self._policy.cores_per_job, *(job.cores or 0 for job in self._latest)])

    def cores_of(self, job: Job) -> int:
        return job.cores or self.expected_cores

    def granted(self, job: Job, cores: int, gpus: int) -> None:
        """By the job's own account. It sees only its first node, so it may understate."""
        self._has_size(job, job.cores or max(cores, self._policy.cores_per_job))
        job.gpus = max(gpus, self._policy.gpus_per_job) if job.gpus is None else job.gpus

    def polled(self, job: Job, status: Status, asked_at: float) -> None:
        """Take in a status of a job that has started or ended."""
        start = status.started_at and status.started_at.timestamp()
        if start and job.started_at is not None and job.clock_offset is not None:
            if start + job.clock_offset > job.started_at + _SAME_RUN:
                return
            job.held_from = start + job.clock_offset
        if status.state is JobState.RUNNING:
            job.alive_at = max(job.alive_at, asked_at)
        elif start and status.ended_at and status.ended_at.timestamp() > start:
            job.seconds_held = status.ended_at.timestamp() - start
        elif not status.state.ended or job.started_at is None:
            return
        job.gpus = job.gpus if status.gpus is None else status.gpus
        if status.cores:
            self._has_size(job, status.cores)

    def held_until(self, job: Job, now: float) -> float:
        """``now``, unless it is known or likely to have ended before."""
        if job.stopped_at is not None:
            return job.stopped_at
        if job.workers:
            return now
        policy = self._policy
        if job.connected_at is None:  # Its prologue may take any time, and gives no sign.
            given_up_at = (job.started_at or 0) + policy.startup_timeout
            latest = min(given_up_at, job.deadline(policy.walltime) or now)
            return min(now, max(job.alive_at, latest))
        patience = policy.close_timeout + _POLLS_TO_SHOW * policy.poll_interval
        return now if now - job.alive_at < patience else job.alive_at

    def ended(self, job: Job, now: float) -> None:
        if job.started_at is not None and job.stopped_at is None:
            # If it left the queue by itself, it did so at some time after the last sign of it.
            has_left = job.status.state.ended if job.status else job.sightings > 0
            job.stopped_at = job.alive_at if has_left else self.held_until(job, now)
        job.cores = self.cores_of(job)
        self._add(self._of_ended, job, now)

    def correct(self, job: Job, status: Status | None) -> None:
        """A job that has ended may still be listed, and only now with its times."""
        if status and status.state.ended:
            self._add(self._of_ended, job, job.since, times=-1)
            self.polled(job, status, job.since)
            self._add(self._of_ended, job, job.since)

    def total(self, live: Iterable[Job], now: float) -> Usage:
        usage = replace(self._of_ended)
        for job in live:
            self._add(usage, job, now)
        return usage

    def _has_size(self, job: Job, cores: int) -> None:
        if job.cores is None:
            self._latest.append(job)
        job.cores, self.largest_grant = cores, max(self.largest_grant or 0, cores)

    def _add(self, usage: Usage, job: Job, now: float, times: int = 1) -> None:
        wait = (now if job.started_at is None else job.started_at) - job.submission.at
        usage.submitted += times
        usage.failed += times * (job.outcome is JobState.FAILED)
        usage.seconds_queued += times * wait
        usage.longest_wait = max(usage.longest_wait, wait)
        seconds = job.seconds_held
        if seconds is None and job.started_at is not None:
            seconds = max(0, self.held_until(job, now) - min(job.started_at, job.held_from))
        if seconds is not None:
            gpus = self._policy.gpus_per_job if job.gpus is None else job.gpus
            usage.started += times
            usage.core_seconds += times * seconds * self.cores_of(job)
            usage.gpu_seconds += times * seconds * gpus
            usage.longest_run = max(usage.longest_run, seconds)
