"""Starts one of our own processes, so that it outlives this one."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

ENTRY_POINT = "jobqueue_core.processes"

# The shell exits at once, so that the process is nobody's child: Jupyter ends a kernel's children.
_AT_ONCE = 'exec 3<&0; "$@" <&3 3<&- &'
# If this process is a batch job or a systemd session, its end signals every process in it.
_ON_STANDBY = """trap '' HUP INT TERM; exec 3<&0; (read -r word || exec "$@") <&3 3<&- &"""
# It must find jobqueue and the plugins wherever we did. PYTHONPATH would be passed on to every job,
# and to the scheduler's commands, of which some run on a Python of their own.
_RUN = (
    "import os, runpy, sys; sys.path[:] = sys.argv.pop().split(os.pathsep); "
    f"runpy.run_module({ENTRY_POINT!r}, run_name='__main__')"
)


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def start(
    process: str,
    folder: Path,
    log: Path,
    stdin: int,
    environment: Mapping[str, str] | None = None,
    *,
    on_standby: bool = False,
) -> None:
    """``on_standby``, it is only a shell, which becomes Python if stdin ends without a line."""
    path = os.pathsep.join(import_path())
    python = [sys.executable, "-u", "-c", _RUN, process, str(folder), path]
    with log.open("ab") as output:
        subprocess.run(
            ["/bin/sh", "-c", _ON_STANDBY if on_standby else _AT_ONCE, "sh", *python],
            stdin=stdin,
            stdout=output,
            stderr=output,
            cwd="/",
            env=environment,
            start_new_session=True,
            check=True,
        )
