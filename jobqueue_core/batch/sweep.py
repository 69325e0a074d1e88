"""Cancels whatever a ledger still lists. The watchdog runs it once the owner has gone."""

from __future__ import annotations

import logging
import signal
import time
from pathlib import Path

from jobqueue_core.batch.commands import Commands
from jobqueue_core.batch.ledger import Entry, Ledger
from jobqueue_core.fleet.actions import Accepted, Cancel, Rejected
from jobqueue_core.fleet.disposal import BLIND_CANCEL_ATTEMPTS
from jobqueue_core.model import Failure

logger = logging.getLogger("jobqueue")

PATIENCE = 6 * 3600
# A submit command that outlived its owner may not have reached the scheduler yet.
_LATE_ARRIVALS = 60


Survey = dict[Entry, tuple[str, ...] | Rejected]
"""For each submission, the ids to cancel, or why they cannot be told."""


class Sweep:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._blueprint = ledger.blueprint()
        self._commands = Commands(self._blueprint)
        self.can_search = self._blueprint.plugins.has("find_submission")
        self._blind_attempts = 0

    def once(self, *, verify: bool, await_late: bool = False) -> bool:
        self._blueprint.folder.revoke_all()  # First, since the scheduler may be slow to answer.
        return self.carry_out(self.survey(verify=verify), await_late=await_late)

    def survey(self, *, verify: bool) -> Survey:
        """Changes nothing. With ``verify``, ids are not trusted: they may have been reused."""
        survey: Survey = {}
        outage = None
        for entry in self._ledger.entries():
            if entry.ids and not (verify and self.can_search):
                survey[entry] = entry.ids
                continue
            found = outage or self._commands.search(self._blueprint.job(entry.tag, entry.size))
            if isinstance(found, Accepted):
                survey[entry] = found.job_ids
            elif found and not found.stray_ids:
                survey[entry] = outage = found
            else:
                survey[entry] = found.stray_ids if found else ()
        return survey

    def carry_out(self, survey: Survey, *, await_late: bool = False) -> bool:
        """Cancel what can be, and say whether nothing is left."""
        revoked = self._blueprint.folder.revoke_all()
        doomed: dict[Entry, tuple[str, ...]] = {}
        for entry, found in survey.items():
            if isinstance(found, Rejected):
                logger.warning("Cannot look for %s. %s", entry.tag, found.message)
            elif found:
                doomed[entry] = found
            elif entry.ids or not (await_late and self.can_search):
                self._ledger.forget(entry.tag, entry.size)
        ids = tuple(job_id for ids in doomed.values() for job_id in ids)
        if ids and self._done(self._commands.cancel(Cancel(ids))):
            logger.info("Cancelled %s.", " ".join(ids))
            for entry in doomed:
                self._ledger.forget(entry.tag, entry.size)
        if self._ledger.entries() or not revoked:
            return False
        self._ledger.remove()
        self._blueprint.folder.remove_if_empty()
        return True

    def until_done(self) -> None:
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < PATIENCE:
            time.sleep(min(60, max(2, elapsed / 8)))
            if self.once(verify=True, await_late=elapsed < _LATE_ARRIVALS):
                return

    def _done(self, problem: Rejected | None) -> bool:
        if problem is None:
            return True
        logger.warning("Cannot cancel. %s", problem.message)
        # With no way to search, jobs that have long ended look just like this.
        self._blind_attempts += problem.failure is not Failure.OUTAGE and not self.can_search
        return self._blind_attempts >= BLIND_CANCEL_ATTEMPTS


def after_owner(ledger: str) -> None:
    """The watchdog's work. The owner has only just gone, so its ids are still its own."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    sweep = Sweep(Ledger(Path(ledger)))
    if not sweep.once(verify=False, await_late=True):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # It may take hours from here.
        sweep.until_done()
