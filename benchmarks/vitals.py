"""What a soak watches: this process's resources, and whatever outlives a cluster."""

import gc
import os
import statistics
import subprocess
import time
from pathlib import Path

import psutil

# How much the last third of a run may exceed the middle one, and still count as flat.
ALLOWED_GROWTH = {"descriptors": 4, "threads": 2, "MiB": 15}


class Vitals:
    def __init__(self):
        self.samples = {name: [] for name in ALLOWED_GROWTH}

    def sample(self):
        gc.collect()
        process = psutil.Process()
        self.samples["descriptors"].append(process.num_fds())
        self.samples["threads"].append(process.num_threads())
        self.samples["MiB"].append(round(process.memory_info().rss / 2**20))

    def by_thirds(self, statistic=statistics.median_low):
        """One figure for each third of the samples."""
        return {
            name: [
                statistic(values[len(values) * n // 3 : len(values) * (n + 1) // 3])
                for n in range(3)
            ]
            for name, values in self.samples.items()
        }

    def growing(self):
        # Each connected worker takes descriptors, so only their least number shows a leak.
        thirds = self.by_thirds() | {"descriptors": self.by_thirds(min)["descriptors"]}
        return [
            name
            for name, most in ALLOWED_GROWTH.items()
            if thirds[name][2] - thirds[name][1] > most
        ]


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
    while True:
        jobs = queue()
        commands = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
        left = [
            *(["no answer from Slurm"] if jobs is None else jobs),
            *map(
                str,
                [*state.glob("ledger/*"), *state.glob("clusters/*/run"), *state.glob("parked/*")],
            ),
            *(line for line in commands if str(state) in line or "multiprocessing" in line),
        ]
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(1)
