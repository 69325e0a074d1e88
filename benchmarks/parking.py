"""What the store costs, beside plain writes to the same disk: ``parking.py COUNT MIB_EACH``.

``parking.py shuffle COUNT`` counts the files of a rechunk of that many inputs and outputs.
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import dask.array
import numpy
import psutil
from distributed import Client, wait

from jobqueue_core import make_cluster
from jobqueue_core.testing import wait_until

MIB = 2**20


def make(seed, size):
    return numpy.full(size, seed % 251, dtype="uint8")


def checksum(array):
    return int(array.sum(dtype="uint64"))


async def watch(worst):
    process = psutil.Process()
    before = process.memory_info().rss
    while True:
        start = time.perf_counter()
        await asyncio.sleep(0.01)
        worst["stall"] = max(worst["stall"], time.perf_counter() - start - 0.01)
        worst["growth_mib"] = max(worst["growth_mib"], (process.memory_info().rss - before) / MIB)


def write_directly(path, count, size):
    data, start = make(1, size), time.perf_counter()
    with path.open("wb") as file:
        file.writelines([data] * count)
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    path.unlink()
    return seconds


def measure(folder, count, size):
    with make_cluster("local", memory="12GiB", n_workers=2) as cluster, Client(cluster) as client:
        client.wait_for_workers(2)
        arrays = client.map(make, range(count), size=size)  # Too cheap to be insured.
        wait(arrays)
        figures = {"direct": write_directly(folder / "direct", count, size)}
        figures |= {"stall": 0, "growth_mib": 0}
        cluster.loop.add_callback(watch, figures)
        start = time.perf_counter()
        cluster.scale(0)
        wait_until(lambda: not cluster.scheduler.workers, 600)
        figures = figures | {"park": time.perf_counter() - start}
        assert all(array.status == "finished" for array in arrays)
        cluster.scale(2)
        client.wait_for_workers(2)
        start = time.perf_counter()
        sums = client.gather(client.map(checksum, arrays))
        assert sums == [seed % 251 * size for seed in range(count)]
        return figures | {"fetch": time.perf_counter() - start}


def shuffle(folder, count):
    values = numpy.arange(count**2).reshape(count, count)
    rows = dask.array.from_array(values, chunks=(1, count))
    with make_cluster("local", cores=2, n_workers=2) as cluster, Client(cluster) as client:
        columns = client.compute(rows.rechunk((count, 1), method="p2p", block_size_limit=1))
        wait_until(lambda: cluster.scheduler.plugins["shuffle"].active_shuffles)
        cluster.scale(0)  # From then on, it runs through files.
        wait_until(lambda: not cluster.scheduler.workers)
        cluster.scale(2)
        start, most = time.perf_counter(), 0
        while not columns.done():
            most = max(most, len(list(folder.glob("*-parked/*"))))
            time.sleep(1)
        assert (columns.result() == values).all()
        return {"files": most, "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = os.environ["SCRATCH"] = folder
        if sys.argv[1] == "shuffle":
            figures = shuffle(Path(folder), int(sys.argv[2]))
        else:
            figures = measure(Path(folder), int(sys.argv[1]), int(float(sys.argv[2]) * MIB))
        print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
