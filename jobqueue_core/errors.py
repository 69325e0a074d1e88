"""The errors that jobqueue raises."""

from __future__ import annotations

import decimal
import difflib
import errno
from collections.abc import Iterable

from jobqueue_core.logs import as_text

_PASSING = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.EHOSTDOWN),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.EINTR, errno.EBUSY),
}
_LARGEST_SHOWN = 10**20
_LONGEST_SHOWN = 200


class JobqueueError(Exception):
    """Base of every error that jobqueue raises."""

    def __str__(self) -> str:
        return as_text(super().__str__())  # It may quote a job or a scheduler.


class ConfigError(JobqueueError, ValueError):
    """An option is unknown, malformed or impossible."""


class PluginError(JobqueueError):
    """A scheduler plugin is missing or broken."""


class CommandError(JobqueueError):
    """A scheduler command failed, or printed something that the plugin cannot read."""


class SubmitError(JobqueueError):
    """The scheduler did not take a job.

    ``job_ids`` names jobs that exist all the same. The core cancels them.
    """

    def __init__(self, message: str = "", job_ids: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.job_ids = tuple(job_ids)


class JobFailedError(JobqueueError):
    """Jobs were accepted, but they bring no workers."""


class BudgetError(JobqueueError):
    """The cluster has spent its ``max_core_hours``."""


def may_pass(error: BaseException | None) -> bool:
    """Whether it says only that the system could not answer just now."""
    return isinstance(error, OSError) and error.errno in _PASSING


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest known word, or nothing."""
    spelled = {each.casefold(): each for each in known}
    nearest = difflib.get_close_matches(word.casefold(), spelled, n=1)
    return f" Did you mean {spelled[nearest[0]]!r}?" if nearest else ""


def abbreviated(value: object) -> str:
    """A user's value as a message shows it, however large it is."""
    if isinstance(value, int) and abs(value) > _LARGEST_SHOWN:  # Python may refuse to print it.
        return f"{decimal.Decimal(value):.3g}"
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
