"""Creates the ledger and starts the watchdog, so that jobs are cancelled if this process dies."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
from collections.abc import Callable

from jobqueue_core import logs
from jobqueue_core.batch.template import JobTemplate
from jobqueue_core.errors import JobqueueError
from jobqueue_core.host.folder import make_private_folder, remove_tree, state_home
from jobqueue_core.jobscript.script import Contact
from jobqueue_core.recovery import log_index
from jobqueue_core.recovery.ledger import Ledger
from jobqueue_core.recovery.orphans import OrphanCleanup
from jobqueue_core.recovery.recorded import RecordedClient
from jobqueue_core.recovery.watchdog import Watchdog


class CleanupGuard:
    """Owns a pool's private folder, ledger, watchdog and exit handler. Every call blocks."""

    def __init__(self, template: JobTemplate, close_at_exit: Callable[[], bool]) -> None:
        """``close_at_exit`` closes the cluster in the ordinary way, and says whether it could."""
        self._template, self._close_cluster = template, close_at_exit
        self._ledger = Ledger.of(template.pool_id)
        self._watchdog: Watchdog | None = None
        self._owner = os.getpid()

    def begin(
        self, name: str, address: str, write_inputs: Callable[[], Contact], listening: str = ""
    ) -> RecordedClient:
        """``write_inputs`` fills the new folder with the files that the workers need."""
        template, folder = self._template, self._template.folder
        if place := template.instead_of_home:
            self._ledger = Ledger(place / template.pool_id)
            logs.tell_user(
                logging.WARNING,
                f"Cannot write in {state_home()}, so this cluster's ledger is in "
                f"{self._ledger.path}. Its jobs are cancelled as always, but other processes "
                "cannot find the cluster.",
            )
        try:
            self._ledger.create(template, name, address, listening)
            self._watchdog = Watchdog(self._ledger)
            folder.create(template.job().log_directory)
            client = RecordedClient(template, self._ledger, write_inputs())
            client.write_script_by_hand()
            folder.publish_inputs()
        except OSError as error:
            raise JobqueueError(
                f"Cannot write the cluster's files: {error}. They go in "
                f"{self._ledger.path.parent}, {folder.path.parent} and "
                f"{template.job().log_directory}, which $XDG_STATE_HOME, "
                "shared_temp_directory and log_directory set."
            ) from error
        self._make_park_folder()
        folder.prune_neighbours()
        log_index.prune()
        atexit.register(self._at_exit)  # After distributed's handlers, so that it runs before them.
        return client

    def end(self, *, jobs_left: bool) -> bool:
        """Remove the files, or leave them and any jobs to the watchdog.

        Returns whether the parked results are gone.
        """
        atexit.unregister(self._at_exit)
        revoked = self._template.folder.revoke_all()
        removed = remove_tree(self._template.park_folder)
        if self._watchdog and (jobs_left or not (revoked and removed)):
            self._watchdog.release()
            return removed
        if self._watchdog:
            self._watchdog.stand_down()
        self._ledger.remove()
        self._template.folder.remove_if_empty()
        return removed

    def leave_to_watchdog(self) -> None:
        """End without touching a file. This one call does not block."""
        atexit.unregister(self._at_exit)
        if self._watchdog:
            self._watchdog.release()

    def cancel_and_end(self) -> None:
        """End with no event loop. The watchdog could, but in a container it dies with us."""
        done = False
        # Some versions of Python start no thread at exit.
        with contextlib.suppress(JobqueueError, RuntimeError):
            done = OrphanCleanup(self._ledger).once(verify=False, await_late=True)
        if done:
            self.end(jobs_left=False)
        else:
            self.leave_to_watchdog()

    def _make_park_folder(self) -> None:
        folder, options = self._template.park_folder, self._template.settings.cluster
        if options.park_limit != 0:
            try:
                folder.parent.mkdir(parents=True, exist_ok=True)
                make_private_folder(folder)
            except OSError as error:
                if options.park_directory:  # Otherwise the first write tries again, and tells.
                    raise JobqueueError(f"Cannot use park_directory: {error}.") from error

    def _at_exit(self) -> None:
        if os.getpid() == self._owner and not self._close_cluster():
            self.cancel_and_end()
