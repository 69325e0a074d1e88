"""Makes each submission in the safe order: ledger first, then the script, then the command."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from jobqueue_core.batch.client import BatchClient, never_raises
from jobqueue_core.batch.template import JobTemplate
from jobqueue_core.errors import JobqueueError, may_pass
from jobqueue_core.fleet import Accepted, Forget, Rejected, Submit, ids_in
from jobqueue_core.host.folder import Folder
from jobqueue_core.jobscript.script import Contact
from jobqueue_core.model import Failure
from jobqueue_core.recovery import log_index
from jobqueue_core.recovery.ledger import Ledger


class RecordedClient(BatchClient):
    """A `BatchClient` with the steps that keep the ledger, script files and log index up to date.

    They are apart from its commands, so that a file system which hangs need not hold those up.
    """

    def __init__(self, template: JobTemplate, ledger: Ledger, contact: Contact) -> None:
        super().__init__(template, lambda job: self.template.script(job, self.contact))
        self.template, self.contact, self._ledger = template, contact, ledger

    @never_raises
    def submit(self, tag: str, size: int, excluded: tuple[str, ...] = ()) -> Accepted | Rejected:
        """All three steps, for a caller that can wait for the file system."""
        order = Submit(tag, size, excluded)
        answer = self.prepare(order) or self.send(order)
        self.record_ids(tag, size, answer)
        return answer

    @never_raises
    def prepare(self, order: Submit) -> Rejected | None:
        """Write the files, without which `send` must not follow."""
        template = self.template
        path = self._ledger.path
        try:
            self._ledger.write(order.tag, order.size)
            path = template.folder.script(order.tag)
            script = template.script(template.job_for(order), self.contact)
            template.folder.write(path, script, 0o700)
        except ConnectionError as error:
            return Rejected(Failure.OUTAGE, str(error), sent=False)
        except OSError as error:
            message = f"Cannot write to {path}: {error.strerror or error}. No job was submitted."
            failure = Failure.OUTAGE if may_pass(error) else Failure.REFUSED
            return Rejected(failure, message, sent=False)
        except JobqueueError as error:
            return Rejected(Failure.REFUSED, str(error), sent=False)
        return None

    @never_raises
    def send(self, order: Submit) -> Accepted | Rejected:
        """A job that the batch scheduler would keep waiting for ever is refused here."""
        if order.excluded_nodes and self.leaves_no_node(order):
            return Rejected(Failure.REFUSED, "Every node is excluded.")
        return super().send(order)

    def write_script_by_hand(self) -> None:
        """Like any job, one that the user submits exits if it finds no script file."""
        job, folder = self.template.job_by_hand(), self.template.folder
        folder.write(folder.script(job.tag), self.template.script(job, self.contact), 0o700)

    def move_to(self, folder: Folder) -> None:
        """Move the private folder, and send all later jobs there."""
        self.template.folder.move_to(folder)
        self.template = self._request = self.template.in_folder(folder)
        self.write_script_by_hand()

    def forget(self, submissions: Sequence[Forget]) -> None:
        self.template.folder.revoke(*(submission.tag for submission in submissions))
        for submission in submissions:
            self._ledger.forget(submission.tag, submission.size)

    def record_ids(self, tag: str, size: int, answer: Accepted | Rejected | None) -> None:
        if not ids_in(answer):
            return
        # On a full disk, the tag is still there to search by.
        with contextlib.suppress(OSError):
            self._ledger.write(tag, size, ids_in(answer))
            if isinstance(answer, Accepted):
                host = self.template.settings.commands.submit_host
                log_index.note(self.template.job(tag, size), answer.element_ids, host)
