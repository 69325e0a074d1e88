"""What the fleet asks of the outside world, and the answers it takes."""

from __future__ import annotations

from dataclasses import dataclass

from jobqueue_core.errors import JobqueueError
from jobqueue_core.model import Failure


@dataclass(frozen=True)
class Submit:
    tag: str
    size: int


@dataclass(frozen=True)
class Search:
    """Look for a submission whose submit command gave no id."""

    tag: str
    size: int


@dataclass(frozen=True)
class Poll:
    job_ids: tuple[str, ...]


@dataclass(frozen=True)
class Cancel:
    job_ids: tuple[str, ...]
    """Plain jobs and whole arrays."""
    ranges: tuple[tuple[str, int, int], ...] = ()
    """Parts of arrays: the array's id, the first element and the last."""


@dataclass(frozen=True)
class Drain:
    """Let a job's running tasks finish, move its results, and then dismiss it."""

    key: str
    finish_by: float
    leave_by: float
    at_walltime: bool


@dataclass(frozen=True)
class Dismiss:
    """Tell a job's workers to exit now."""

    key: str


@dataclass(frozen=True)
class Revoke:
    """See to it that a submission's jobs exit at once if they ever start."""

    tag: str


@dataclass(frozen=True)
class Forget:
    """Nothing is left of this submission."""

    tag: str
    size: int


@dataclass(frozen=True)
class Report:
    level: int
    message: str
    log_of: str | None = None
    """The key of the job whose log explains it."""


Request = Submit | Search | Poll | Cancel
"""Needs the batch scheduler. Only one is out at a time, and each must be answered."""
Action = Request | Drain | Dismiss | Revoke | Forget | Report


@dataclass(frozen=True)
class Accepted:
    element_ids: tuple[str, ...]
    array_id: str | None = None

    @property
    def job_ids(self) -> tuple[str, ...]:
        """The fewest ids that cover the submission."""
        return (self.array_id,) if self.array_id else self.element_ids


@dataclass(frozen=True)
class Rejected:
    failure: Failure
    message: str
    stray_ids: tuple[str, ...] = ()
    """Jobs that exist all the same."""


@dataclass(frozen=True)
class Trouble:
    """Why workers will not come."""

    error: type[JobqueueError]
    message: str
    log_of: str | None = None
