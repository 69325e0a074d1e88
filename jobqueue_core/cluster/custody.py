"""Sets up, and takes down, what makes sure that a cluster's jobs end with it."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from distributed.security import Security

from jobqueue_core.batch import log_index
from jobqueue_core.batch.blueprint import Blueprint
from jobqueue_core.batch.desk import Desk
from jobqueue_core.batch.folder import PRELOAD, write_private
from jobqueue_core.batch.ledger import Ledger
from jobqueue_core.batch.script import Contact
from jobqueue_core.batch.sweep import Sweep
from jobqueue_core.batch.watchdog import Watchdog
from jobqueue_core.cluster.security import store_client_keys, worker_arguments
from jobqueue_core.cluster.worker_config import worker_environment
from jobqueue_core.errors import JobqueueError


class Custody:
    """The private folder, the ledger, the watchdog and the exit handler. Every call blocks."""

    def __init__(self, blueprint: Blueprint, close_at_exit: Callable[[], object]) -> None:
        self._blueprint, self._close = blueprint, close_at_exit
        self._ledger = Ledger.of(blueprint.cluster_id)
        self._watchdog: Watchdog | None = None
        self._owner = os.getpid()

    def begin(self, name: str, address: str, security: Security, protocol: str) -> Desk:
        blueprint, folder = self._blueprint, self._blueprint.folder
        try:
            self._ledger.create(blueprint, name, address)
            self._watchdog = Watchdog(self._ledger)
            folder.create(blueprint.job().log_directory)
            inputs = folder.local.inputs
            write_private(
                inputs / PRELOAD, Path(__file__).with_name("nanny_preload.py").read_bytes()
            )
            arguments = worker_arguments(security, protocol, inputs)
            store_client_keys(security, protocol, folder.local)
            environment = worker_environment(blueprint.settings.worker, inputs)
            folder.publish_inputs()
        except OSError as error:
            raise JobqueueError(
                f"Cannot write the cluster's files: {error}. Their places are set by "
                "$XDG_STATE_HOME, shared_temp_directory and log_directory."
            ) from error
        folder.prune_neighbours()
        log_index.prune()
        atexit.register(self._at_exit)  # After distributed's handlers, so that it runs before them.
        return Desk(blueprint, self._ledger, Contact(address, arguments, environment))

    def end(self, *, jobs_left: bool) -> None:
        atexit.unregister(self._at_exit)
        revoked = self._blueprint.folder.revoke_all()
        if self._watchdog and (jobs_left or not revoked):
            self._watchdog.release()
            return
        if self._watchdog:
            self._watchdog.stand_down()
        self._ledger.remove()
        self._blueprint.folder.remove_if_empty()

    def sweep(self) -> None:
        """End with no event loop. The watchdog could, but in a container it dies with us."""
        done = False
        with contextlib.suppress(JobqueueError):
            done = Sweep(self._ledger).once(verify=False, await_late=True)
        self.end(jobs_left=not done)

    def _at_exit(self) -> None:
        if os.getpid() == self._owner and not self._close():
            self.sweep()
