"""The `local` scheduler's own commands. Run by path, so that they start without the package.

jobs.py submit SCRIPT COUNT LOG_STEM TAG   prints a process id for each job
jobs.py list TAG                           prints the ids of live jobs whose tag starts so
jobs.py cancel TAG ID...
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil

_GRACE = 5


def submit(script: str, count: str, log_stem: str, tag: str) -> None:
    for index in range(1, int(count) + 1):
        with open(f"{log_stem}-{index}.log", "ab") as log:
            job = subprocess.Popen(
                [script],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "JOBQUEUE_LOCAL_INDEX": str(index), "JOBQUEUE_LOCAL_TAG": tag},
                start_new_session=True,
            )
        print(job.pid, flush=True)


def live(tag: str) -> list[int]:
    """Process ids get reused, so a job is known by its tag."""
    jobs = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            if os.getsid(process.pid) == process.pid and process.uids().real == os.getuid():
                own = process.environ().get("JOBQUEUE_LOCAL_TAG")
                if f"{own}-".startswith(f"{tag}-") and process.cmdline()[-1].endswith(".sh"):
                    jobs.append(process.pid)
    return jobs


def cancel(tag: str, *job_ids: str) -> None:
    groups = [pid for pid in live(tag) if str(pid) in job_ids]
    _signal(groups, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE
    while set(groups) & set(live(tag)) and time.monotonic() < deadline:
        time.sleep(0.05)
    _signal(groups, signal.SIGKILL)


def _signal(groups: list[int], number: int) -> None:
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, number)


if __name__ == "__main__":
    verb, *arguments = sys.argv[1:]
    if verb == "submit":
        submit(*arguments)
    elif verb == "cancel":
        cancel(*arguments)
    else:
        print(*live(*arguments))
