"""Asks the batch scheduler for one scheduler_job, and takes that request back."""

from __future__ import annotations

import contextlib
import logging
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from jobqueue_core.batch.client import BatchClient
from jobqueue_core.batch.configure import configure_scheduler_job
from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.detached.scheduler_job.record import JobRecord
from jobqueue_core.errors import ConfigError, SubmitError
from jobqueue_core.fleet import Accepted, Cancel, Rejected, Submit, ids_in
from jobqueue_core.host import background
from jobqueue_core.jobscript.script import Contact
from jobqueue_core.model import Failure, JobSpec
from jobqueue_core.recovery import log_index

logger = logging.getLogger("jobqueue")

# Seconds for a search or a cancel to be answered, and between two tries. A job that is missed finds
# no script, and exits.
_OUTAGE_PATIENCE, _BETWEEN_TRIES = 60, 2

_Answer = TypeVar("_Answer")


class JobRequest:
    """Its template changes whenever a walltime is refused and a shorter one is tried."""

    def __init__(self, record: JobRecord, options: UserOptions, cluster_folder: Path) -> None:
        self._record, self._options, self._cluster_folder = record, options, cluster_folder
        self.is_new = "scheduler" not in record.known
        self._configure()

    def _configure(self) -> None:
        try:
            self.template = configure_scheduler_job(
                self._options, self._record.known["pool_id"], self._record.walltimes.first
            )
        except ConfigError:  # A site's plugin may have a limit.
            if not self._record.walltimes.untried:
                raise
            return self._try_shorter()
        self.job, self.client = self.template.job(), BatchClient(self.template, self._script_of)

    def _try_shorter(self) -> None:
        walltimes = self._record.walltimes
        self._record.note(walltimes=walltimes.below(walltimes.untried[0])._asdict())
        self._configure()

    def submit(self) -> None:
        template, job = self.template, self.job
        if not self.is_new:  # An earlier monitor died as it submitted.
            answer = self.client.search(job.tag, 1)
        else:
            self._note_request()
            template.folder.create(job.log_directory)
            excluded = tuple(self._record.known.get("excluded", ()))
            while _is_refusal(answer := self._send(excluded)) and self._record.walltimes.untried:
                self._try_shorter()
                self._note_request()
        if isinstance(answer, Rejected) and answer.failure is Failure.OUTAGE:
            found = _through_outage(lambda: self.client.search(job.tag, 1))  # It may be queued.
            answer = found if isinstance(found, Accepted) else answer
        if not isinstance(answer, Accepted):
            if strays := ids_in(answer):
                self.client.cancel(Cancel(strays))
            words = answer.message if answer else "Its submission was interrupted."
            raise SubmitError(f"The scheduler_job was not accepted. {words}")
        self._record.note(id=answer.element_ids[0], submitted_at=time.time(), state="pending")
        with contextlib.suppress(OSError):
            log_index.note(job, answer.element_ids, None)

    def _note_request(self) -> None:
        policy = self.template.policy
        asked = [policy.cores_per_job, policy.gpus_per_job]
        self._record.note(
            scheduler=self.template.plugins.name, walltime=policy.walltime, asked=asked
        )

    def _send(self, excluded: tuple[str, ...]) -> Accepted | Rejected:
        """If no other node can run it, it takes its chance on those that have failed."""
        folder, order = self.template.folder, Submit(self.job.tag, 1, excluded)
        if excluded and self.client.leaves_no_node(order):
            return self._send(())
        folder.write(folder.script(order.tag), self._script_of(self.template.job_for(order)), 0o700)
        answer = self.client.send(order)
        return self._send(()) if excluded and _is_refusal(answer) else answer

    def _script_of(self, job: JobSpec) -> str:
        words = f"-u -m {background.ENTRY_POINT} owner {shlex.quote(str(self._cluster_folder))}"
        words += f" {self._record.known['pool_id']}"
        return self.template.script(job, Contact(), instead_of_workers=words)

    def cancel(self) -> bool:
        """Whether the job was there, and the batch scheduler has taken the cancel."""
        # A monitor that took over may have an id that has since gone to another job.
        if self.template.policy.can_search and self.client.search(self.job.tag, 1) is None:
            return False
        order = Cancel((self._record.known["id"],))
        if problem := _through_outage(lambda: self.client.cancel(order)):
            logger.warning("Cannot cancel the job, which exits as it starts. %s", problem.message)
        return not problem


def _is_refusal(answer: Accepted | Rejected | None) -> bool:
    return isinstance(answer, Rejected) and answer.failure is Failure.REFUSED and not ids_in(answer)


def _through_outage(ask: Callable[[], _Answer]) -> _Answer:
    deadline = time.monotonic() + _OUTAGE_PATIENCE
    while isinstance(answer := ask(), Rejected) and answer.failure is Failure.OUTAGE:
        if time.monotonic() > deadline:
            break
        time.sleep(_BETWEEN_TRIES)
    return answer
