"""What a soak watches: the owner's resources, and whatever outlives a cluster."""

import ctypes
import gc
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from functools import reduce
from operator import and_
from pathlib import Path

import psutil

# By how much the least figure in the last third of a run may exceed that in the middle one. Only
# the least shows a leak, since each worker and each round takes some for a while.
ALLOWED_GROWTH = {"descriptors": 0, "threads": 0, "files": 0, "MiB": 2}


def vitals_now():
    """Of this process. The logs and reports, which are kept on purpose, do not count."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    process, state = psutil.Process(), Path(os.environ["XDG_STATE_HOME"], "jobqueue")
    folders = [*os.walk(state), *os.walk(os.environ.get("SCRATCH", ""))]
    kept = {"logs", "reports"}
    return {
        "descriptors": process.num_fds(),
        "threads": sorted(thread.name for thread in threading.enumerate()),
        "files": [n for at, _, names in folders if not kept & set(Path(at).parts) for n in names],
        "MiB": round(process.memory_info().rss / 2**20, 1),
        "blocks": sys.getallocatedblocks(),
    }


class Vitals:
    def __init__(self):
        self.samples = []

    def sample(self, figures):
        self.samples.append(figures)

    def least(self, name):
        """In each third of the samples."""
        values, count = [each[name] for each in self.samples], len(self.samples)
        thirds = [values[count * n // 3 : count * (n + 1) // 3] for n in range(3)]
        if name == "files":  # Those that stay. There may be no moment without a live job's.
            return [[*reduce(and_, map(Counter, third)).elements()] for third in thirds]
        return [min(third, key=amount) for third in thirds]

    def by_thirds(self):
        return {name: list(map(amount, self.least(name))) for name in self.samples[0]}

    def growing(self):
        for name, most in ALLOWED_GROWTH.items():
            _, before, after = self.least(name)
            if amount(after) - amount(before) > most:
                new = list(Counter(after) - Counter(before))[:9] if isinstance(after, list) else ""
                yield f"growing {name} {new}".strip()


def amount(value):
    return len(value) if isinstance(value, list) else value


def queue(*flags):
    """The ids of live jobs, or None if Slurm does not say at once."""
    argv = ["/usr/bin/squeue", "--me", "--noheader", "--array", "--format=%i", *flags]
    try:
        done = subprocess.run(argv, capture_output=True, text=True, timeout=5)
    except subprocess.TimeoutExpired:
        return None
    return None if done.returncode else done.stdout.split()


def leftovers(patience=180):
    """The jobs, ledgers, keys, parked results and helper processes left after that long."""
    state, deadline = Path(os.environ["XDG_STATE_HOME"], "jobqueue"), time.monotonic() + patience
    scratch = Path(os.environ.get("SCRATCH", state / "parked"))
    while True:
        jobs = queue()
        commands = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
        left = [
            *(["no answer from Slurm"] if jobs is None else jobs),
            *map(str, [*state.glob("ledger/*"), *state.glob("clusters/*/run")]),
            *map(str, [*state.glob("detached/*/*journal*"), *scratch.glob("*")]),
            *(line for line in commands if str(state) in line or "multiprocessing" in line),
        ]
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(1)
