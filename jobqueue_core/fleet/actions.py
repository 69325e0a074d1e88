"""What the fleet asks of the outside world, and the answers that it takes.

A ``tag`` names a submission. A ``key`` names one job of it: ``<tag>-<element>``.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from jobqueue_core.errors import JobqueueError
from jobqueue_core.model import Failure, Status


@dataclass(frozen=True)
class Submit:
    """Submit ``size`` jobs with one command. Answer with `Fleet.submitted`."""

    tag: str
    size: int
    excluded_nodes: tuple[str, ...] = ()
    walltime: int | None = None
    """Seconds to ask for, if the budget does not pay for the pool's own walltime."""


@dataclass(frozen=True)
class Search:
    """Look for a submission whose submit command gave no id. Answer with `Fleet.searched`."""

    tag: str
    size: int


@dataclass(frozen=True)
class Poll:
    """Ask for the states of these jobs and arrays. Answer with `Fleet.polled`."""

    job_ids: tuple[str, ...]


@dataclass(frozen=True)
class AskHistory:
    """Ask the accounting how these jobs ended. Answer with `Fleet.history_told`."""

    job_ids: tuple[str, ...]


@dataclass(frozen=True)
class Confirm:
    """At close, ask whether these have really left the queue. Answer with `Fleet.confirmed`."""

    job_ids: tuple[str, ...]


@dataclass(frozen=True)
class Cancel:
    """Cancel jobs. Answer with `Fleet.cancelled`."""

    job_ids: tuple[str, ...]
    """Plain jobs and whole arrays."""
    ranges: tuple[tuple[str, int, int], ...] = ()
    """Parts of arrays: the array's id, the first element and the last."""


class Cause(enum.Enum):
    """Why a job's workers go. It decides what is counted against the tasks that they ran."""

    SURPLUS = enum.auto()
    IDLE = enum.auto()
    """The cluster has not been used for ``idle_limit``."""
    WALLTIME = enum.auto()
    BUDGET = enum.auto()
    """``max_core_hours`` is spent, or has shortened the job's walltime. Nothing is counted."""
    INTERRUPTION = enum.auto()
    """The site's doing, or a person's. Nothing is counted."""
    FAULT = enum.auto()
    """Anything else, so perhaps a task's."""


@dataclass(frozen=True)
class Drain:
    """Let a job's running tasks finish, move its results, and shut its workers down.

    Answer with `Fleet.drained`. A second one for the same job only changes the terms.
    """

    key: str
    finish_by: float
    """When tasks that still run are given up."""
    leave_by: float
    """When results that have not moved are given up."""
    cause: Cause
    started_at: float
    urgent: bool = False
    """The job may be killed at any moment, so its results should not wait for its tasks."""


@dataclass(frozen=True)
class Evict:
    """A job has ended without a drain. Remove any workers that Dask still takes for alive."""

    key: str
    cause: Cause
    started_at: float


@dataclass(frozen=True)
class Dismiss:
    """Tell a job's workers to exit now."""

    key: str


@dataclass(frozen=True)
class Revoke:
    """Remove a submission's script file, so that its jobs exit at once if they ever start."""

    tag: str


@dataclass(frozen=True)
class Forget:
    """Nothing is left of this submission: remove it from the ledger."""

    tag: str
    size: int


@dataclass(frozen=True)
class Report:
    """Tell the user, at this logging level."""

    level: int
    message: str
    log_of: str | None = None
    """The key of the job whose log explains it."""


Request = Submit | Search | Poll | AskHistory | Confirm | Cancel
"""Needs the batch scheduler. Only one is out at a time, and each must be answered."""
Action = Request | Drain | Evict | Dismiss | Revoke | Forget | Report


@dataclass(frozen=True)
class Accepted:
    """The jobs that a submission made."""

    element_ids: tuple[str, ...]
    array_id: str | None = None

    @property
    def job_ids(self) -> tuple[str, ...]:
        """The fewest ids that cover the submission."""
        return (self.array_id,) if self.array_id else self.element_ids


@dataclass(frozen=True)
class Rejected:
    """The answer to any request that failed."""

    failure: Failure
    message: str
    stray_ids: tuple[str, ...] = ()
    """Jobs that exist all the same."""
    bug: type[JobqueueError] | None = None
    """The error to raise, if the cause is a bug in a plugin or in the core."""
    sent: bool = True
    """False if the batch scheduler was never asked, as when a file could not be written."""


def ids_in(answer: Accepted | Rejected | None) -> tuple[str, ...]:
    """The jobs that exist, whatever became of the submit or search."""
    if isinstance(answer, Accepted):
        return answer.job_ids
    return answer.stray_ids if answer else ()


def status_of(statuses: Mapping[str, Status], job_id: str, array_id: str | None) -> Status | None:
    """A job's own status, or else that of its whole array."""
    return statuses.get(job_id) or statuses.get(array_id or "")


def key_in(worker_name: str) -> str:
    """The key of the job whose worker has this name: ``<pool id>-<serial>-<element>``."""
    return "-".join(worker_name.split("-")[:3])
