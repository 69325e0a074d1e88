"""The one entry point of the processes that we start: ``python -m jobqueue_core.processes NAME``.

A watchdog, a queued job or another host may run it after an upgrade. So this module, and the names
and arguments below, never change. Each process imports only what it needs.
"""

from __future__ import annotations

import gc
import sys
from pathlib import Path


def main(process: str, *arguments: str) -> None:
    if process == "watchdog":  # With a ledger's folder.
        from jobqueue_core.recovery.orphans import after_owner

        after_owner(*arguments)
        from jobqueue_core.detached import tidy_up

        tidy_up()
    elif (
        process == "owner"
    ):  # With a detached cluster's folder, and the id of any job that it is in.
        from jobqueue_core.detached import held_by_this_process

        with held_by_this_process(Path(arguments[0])):  # First, since the imports can take long.
            gc.disable()  # They make little garbage, and each collection would visit all they made.
            from jobqueue_core.cluster import JobqueueCluster
            from jobqueue_core.detached import run_owner

            gc.freeze()
            gc.enable()
            run_owner(JobqueueCluster, *arguments)
    elif process == "monitor":  # With that folder.
        from jobqueue_core.detached import run_monitor

        run_monitor(*arguments)
    elif process == "answer":  # With a request on stdin.
        from jobqueue_core.detached import answer_over_ssh

        answer_over_ssh()
    else:
        sys.exit(f"This version of jobqueue-core has no process {process!r}. Upgrade it.")


if __name__ == "__main__":
    main(*sys.argv[1:])
