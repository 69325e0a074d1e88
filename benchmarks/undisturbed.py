"""What the store costs when no job leaves, in seconds, on the Slurm test bed.

``undisturbed.py insurance`` compares with ``park_limit=0``. ``undisturbed.py shuffles`` compares
with dask-jobqueue under TLS, and needs pandas and pyarrow. One round varies by more than the cost
that is looked for, so the figure is the median ratio of many pairs of rounds.
"""

import contextlib
import json
import logging
import operator
import os
import statistics
import sys
import tempfile
import time
import zlib

import dask.array
import dask.datasets
import numpy
import psutil
from dask_jobqueue import SLURMCluster
from distributed import Client, wait

from jobqueue_core import make_cluster

JOB = {"cores": 1, "memory": "6GiB", "walltime": "01:00:00"}
ROUNDS = 31
# Of that many sorted ratios, these enclose their true median with 97% confidence.
LOW, HIGH = 9, 21


def costly(seed):
    """About a fifth of a second, for as many bytes as are just worth insuring."""
    data = numpy.random.default_rng(seed).bytes(2**20)
    for _ in range(8):
        zlib.compress(data)
    return data


def insurance(client, seed):
    wait(client.map(costly, range(1000 * seed, 1000 * seed + 60)))


def rechunk(client, seed):
    rows = dask.array.random.default_rng(seed).random((8000, 8000), chunks=(100, -1))
    rows.rechunk((-1, 100), method="p2p", block_size_limit=1).sum().compute()


def merge(client, seed):
    span = {"end": "2000-02-10", "dtypes": {"id": int, "x": float}}
    left, right = (dask.datasets.timeseries(seed=seed + n, **span).reset_index() for n in (0, 99))
    left.merge(right, on="timestamp", shuffle_method="p2p").x_x.sum().compute()


@contextlib.contextmanager
def suspended(processes):
    """Idle workers poll, and on two cores that would be charged to the other contender."""
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()
        time.sleep(0.2)  # They catch up.


def processes_of(client):
    pids = (client.run(os.getpid, nanny=nanny).values() for nanny in (False, True))
    return [psutil.Process(pid) for each in pids for pid in each]


def measure(works, contenders):
    """The contenders take turns, since the machine's speed drifts."""
    clients = {who: Client(cluster, set_as_default=False) for who, cluster in contenders.items()}
    seconds = {(work.__name__, who): [] for work in works for who in clients}
    for client in clients.values():
        client.cluster.scale(2)
        client.wait_for_workers(2)
    others = dict(zip(clients, map(processes_of, reversed(clients.values())), strict=True))
    for seed in range(ROUNDS + 1):
        for work in works:
            for who in sorted(clients, reverse=seed % 2):
                client = clients[who]
                with client.as_current(), dask.config.set(scheduler=client), suspended(others[who]):
                    start = time.perf_counter()
                    work(client, seed)
                    seconds[work.__name__, who].append(time.perf_counter() - start)
    for work in works:
        # The first round has the imports.
        ours, baseline = (seconds[work.__name__, who][1:] for who in clients)
        ratios = sorted(map(operator.truediv, ours, baseline))
        samples = {"jobqueue": ours, "baseline": baseline, "ratio": ratios}
        medians = {name: round(statistics.median(each), 3) for name, each in samples.items()}
        interval = [round(ratios[LOW], 3), round(ratios[HIGH], 3)]
        print(json.dumps({"work": work.__name__, **medians, "interval": interval}))
    for client in clients.values():
        client.close()


if __name__ == "__main__":
    logging.getLogger("distributed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = folder
        if sys.argv[1] == "insurance":
            works, other = [insurance], make_cluster("slurm", park_limit=0, **JOB)
        else:
            works = [rechunk, merge]
            other = SLURMCluster(security=True, protocol="tls", shared_temp_directory=folder, **JOB)
        with other, make_cluster("slurm", **JOB) as ours:
            measure(works, {"jobqueue": ours, "baseline": other})
