"""Stands in for a node, and for a user's process in another locale."""

import _strptime
import calendar
import contextlib
import os
import subprocess
from unittest import mock

GERMAN_DAYS = ["Mo", "Di", "Mi", "Do", "Fr", "Sa", "So"]
GERMAN_MONTHS = [
    "",
    "Jan",
    "Feb",
    "Mär",
    "Apr",
    "Mai",
    "Jun",
    "Jul",
    "Aug",
    "Sep",
    "Okt",
    "Nov",
    "Dez",
]


def granted(bench, folder, programs=(), **variables):
    """What the job's script reports as ``CORES+GPUS``, and the GPUs that its workers may use.

    The node has 96 processors. ``programs`` gives shell code for the commands that it has.
    """
    for name, code in {"getconf": "echo 96", **dict(programs)}.items():
        (folder / name).write_text(f"#!/bin/sh\n{code}\n")
        (folder / name).chmod(0o700)
    script = bench.script
    end = script.index("\n", script.index("export JOBQUEUE_GRANTED="))
    code = script[script.index('jq_cores="') : end]
    code += '\necho "$JOBQUEUE_GRANTED"; echo "${CUDA_VISIBLE_DEVICES:-}"'
    env = {"PATH": f"{folder}:{os.defpath}", **{name: str(v) for name, v in variables.items()}}
    said = subprocess.run(["/bin/sh", "-euc", code], env=env, capture_output=True, text=True)
    assert (said.returncode, said.stderr) == (0, "")
    return tuple(said.stdout.splitlines())


@contextlib.contextmanager
def in_german():
    """As after ``setlocale(LC_TIME, "de_DE")``, which few machines have installed."""
    with (
        mock.patch.multiple(calendar, day_abbr=GERMAN_DAYS, month_abbr=GERMAN_MONTHS),
        mock.patch.multiple(_strptime, _TimeRE_cache=_strptime.TimeRE(), _regex_cache={}),
    ):
        yield
