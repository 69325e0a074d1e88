"""Cancels whatever a ledger still lists. The watchdog runs it once the owner has gone."""

from __future__ import annotations

import logging
import signal
import time
import weakref
from pathlib import Path

from jobqueue_core.batch.client import BatchClient
from jobqueue_core.errors import JobqueueError, may_pass
from jobqueue_core.fleet import UNCHECKED_CANCEL_ATTEMPTS, Cancel, Rejected, ids_in
from jobqueue_core.host.executor import SerialExecutor
from jobqueue_core.host.folder import remove_tree
from jobqueue_core.model import Failure
from jobqueue_core.recovery.ledger import Entry, Ledger

logger = logging.getLogger("jobqueue")

# For how many hours the watchdog keeps trying while the batch scheduler is down.
WATCHDOG_HOURS = 6
# A submit command that outlived its owner may take this many seconds to reach the scheduler.
_LATE_ARRIVALS = 60
# The pause between attempts is this fraction of the time so far, within these seconds.
_PAUSE_FRACTION, _SHORTEST_PAUSE, _LONGEST_PAUSE = 1 / 8, 2, 60
# Seconds to wait for the shared folder, which may hang: before the cancel, and after it.
_FILES_BEFORE, _FILES_AFTER = 1, 30

Survey = dict[Entry, tuple[str, ...] | Rejected]
"""For each submission, the ids to cancel, or why they cannot be told."""


class OrphanCleanup:
    """Finds and cancels the jobs of one ledger, and then removes its files."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        request = ledger.request()
        self._folder, self._client = request.folder, BatchClient(request)
        self._parked = request.park_folder
        self._files = SerialExecutor("jobqueue files")
        weakref.finalize(self, self._files.close)
        self.can_search = request.plugins.has("find_submission")
        self._unchecked_attempts = 0

    def once(self, *, verify: bool, await_late: bool = False) -> bool:
        # First, since the scheduler may be slow to answer.
        self._files.wait_for(_FILES_BEFORE, self._folder.revoke_all)
        try:
            return self.carry_out(self.survey(verify=verify), await_late=await_late)
        except JobqueueError as error:
            logger.warning("%s", error)
            return False

    def survey(self, *, verify: bool) -> Survey:
        """Changes nothing. With ``verify``, ids are not trusted: they may have been reused."""
        survey: Survey = {}
        outage = None
        for entry in self._ledger.entries():
            if entry.ids and not (verify and self.can_search):
                survey[entry] = entry.ids
                continue
            found = outage or self._client.search(entry.tag, entry.size)
            if isinstance(found, Rejected) and not found.stray_ids:
                survey[entry] = outage = found  # The other searches would only fail too.
            else:
                survey[entry] = ids_in(found)
        return survey

    def carry_out(self, survey: Survey, *, await_late: bool = False) -> bool:
        """Cancel what can be, and say whether nothing is left.

        With ``await_late``, a submission that has no id and was not found stays in the ledger.
        """
        to_cancel: dict[Entry, tuple[str, ...]] = {}
        for entry, found in survey.items():
            if isinstance(found, Rejected):
                logger.warning("Cannot look for %s. %s", entry.tag, found.message)
            elif found:
                to_cancel[entry] = found
            elif entry.ids or not (await_late and self.can_search):
                self._ledger.forget(entry.tag, entry.size)
        ids = tuple(job_id for ids in to_cancel.values() for job_id in ids)
        if ids and self._cancel(ids):
            logger.info("Cancelled %s.", " ".join(ids))
            for entry in to_cancel:
                self._ledger.forget(entry.tag, entry.size)
        removed = self._files.wait_for(_FILES_AFTER, self._remove_files)
        if self._ledger.entries() or not removed:
            return False
        self._ledger.remove()
        self._folder.remove_if_empty()
        return True

    def until_done(self) -> None:
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < WATCHDOG_HOURS * 3600:
            time.sleep(min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, _PAUSE_FRACTION * elapsed)))
            if self.once(verify=True, await_late=elapsed < _LATE_ARRIVALS):
                return

    def _remove_files(self) -> bool:
        revoked = self._folder.revoke_all()
        return remove_tree(self._parked) and revoked

    def _cancel(self, ids: tuple[str, ...]) -> bool:
        problem = self._client.cancel(Cancel(ids))
        if problem is None:
            return True
        logger.warning("Cannot cancel. %s", problem.message)
        # With no way to search, jobs that have long ended look just like this.
        if problem.failure is not Failure.OUTAGE and not self.can_search:
            self._unchecked_attempts += 1
        return self._unchecked_attempts >= UNCHECKED_CANCEL_ATTEMPTS


def after_owner(ledger: str) -> None:
    """The watchdog's work. The owner has only just gone, so its ids are still its own."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    cleanup = _when_readable(Ledger(Path(ledger)))
    if not cleanup.once(verify=False, await_late=True):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # It may take hours from here.
        cleanup.until_done()


def _when_readable(ledger: Ledger) -> OrphanCleanup:
    deadline = time.monotonic() + WATCHDOG_HOURS * 3600
    while True:
        try:
            return OrphanCleanup(ledger)
        except JobqueueError as error:
            if not may_pass(error.__cause__) or time.monotonic() > deadline:
                raise
        time.sleep(_SHORTEST_PAUSE)
