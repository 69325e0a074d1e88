"""Makes a submission: written down first, then scripted, then sent."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from jobqueue_core.batch import log_index
from jobqueue_core.batch.blueprint import Blueprint
from jobqueue_core.batch.commands import Commands
from jobqueue_core.batch.ledger import Ledger
from jobqueue_core.batch.script import Contact
from jobqueue_core.errors import JobqueueError
from jobqueue_core.fleet.actions import Accepted, Forget, Rejected
from jobqueue_core.model import Failure


class Desk:
    """Keeps the ledger and the folder in step with the scheduler. Every call blocks."""

    def __init__(self, blueprint: Blueprint, ledger: Ledger, contact: Contact) -> None:
        self.blueprint, self._ledger, self.contact = blueprint, ledger, contact
        self.commands = Commands(blueprint)

    def submit(self, tag: str, size: int) -> Accepted | Rejected:
        job, script = self.blueprint.job(tag, size), self.blueprint.folder.script(tag)
        try:
            self._ledger.write(tag, size)
            self.blueprint.folder.write(script, self.blueprint.script(job, self.contact), 0o700)
        except ConnectionError as error:
            return Rejected(Failure.OUTAGE, str(error))
        except OSError as error:
            message = f"Nothing is submitted that cannot be written down first: {error}"
            return Rejected(Failure.REFUSED, message)
        except JobqueueError as error:
            return Rejected(Failure.REFUSED, str(error))
        answer = self.commands.submit(job)
        self._note(tag, size, answer)
        return answer

    def search(self, tag: str, size: int) -> Accepted | Rejected | None:
        answer = self.commands.search(self.blueprint.job(tag, size))
        self._note(tag, size, answer)
        return answer

    def forget(self, submissions: Sequence[Forget]) -> None:
        self.blueprint.folder.revoke(*(submission.tag for submission in submissions))
        for submission in submissions:
            self._ledger.forget(submission.tag, submission.size)

    def _note(self, tag: str, size: int, answer: Accepted | Rejected | None) -> None:
        ids = answer.job_ids if isinstance(answer, Accepted) else answer and answer.stray_ids
        if ids:
            with contextlib.suppress(
                OSError
            ):  # On a full disk, the tag is still there to search by.
                self._ledger.write(tag, size, ids)
                if isinstance(answer, Accepted):
                    log_index.note(
                        self.blueprint.job(tag, size),
                        answer.element_ids,
                        self.blueprint.settings.commands.submit_host,
                    )
