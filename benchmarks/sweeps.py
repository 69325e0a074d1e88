"""Tasks with uneven needs, printed as JSON.

``sweeps.py uneven`` and ``sweeps.py gpus`` need the Slurm test bed. ``sweeps.py waiting COUNT`` has
that many tasks of mixed needs wait, and times our own code on the Dask scheduler's event loop.
"""

import asyncio
import json
import logging
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import dask
from distributed import Client, wait

from jobqueue_core import make_cluster
from jobqueue_core.testing import wait_until

GIB = 2**30
SMALL = {"cores": 4, "processes": 1, "memory": 1 * GIB, "walltime": "1m"}
POOLS = {
    "small": SMALL,
    "large": SMALL | {"memory": 4 * GIB},
    "long": SMALL | {"walltime": "10m"},
}


def simulate(number, record):
    with open(record, "a") as file:
        file.write(f"{number}\n")
    held = b"x" * (1300 * 2**20 if number % 100 == 30 else 1)
    time.sleep(70 if number % 150 == 10 else 3)
    return number + 0 * len(held)


def sweep(pools, record):
    with make_cluster("slurm", pools=pools) as cluster, Client(cluster) as client:
        for pool in pools:
            cluster.adapt(pool=pool, maximum_jobs=1 if pool in ("large", "long") else 4)
        start = time.monotonic()
        right = client.gather(client.map(simulate, range(400), record=record)) == list(range(400))
        seconds = time.monotonic() - start
    runs, used = Counter(Path(record).read_text().split()), cluster.report().pools
    hours = sum(used[n].core_hours / p["cores"] * p["memory"] / GIB for n, p in pools.items())
    return {
        "right": right,
        "seconds": round(seconds),
        "runs": runs.total(),
        "most_runs_of_one": max(runs.values()),
        "gib_hours": round(hours, 3),
    }


async def uneven():
    """Four of 400 tasks need the large pool, and three the long one."""
    alone = {"only": POOLS["large"] | {"walltime": "10m"}}
    both = (asyncio.to_thread(sweep, pools, f"runs-{len(pools)}") for pools in (POOLS, alone))
    return dict(zip(("three pools", "large alone"), await asyncio.gather(*both), strict=True))


def train(_):
    time.sleep(5)


async def gpus():
    def measure():
        with make_cluster("slurm", gpus=1, cores=4) as cluster, Client(cluster) as client:
            futures = client.map(train, range(16), resources={"GPU": 1})
            cluster.scale(jobs=4)
            wait_until(lambda: sum(job.state == "running" for job in cluster.jobs) == 4)
            start = time.monotonic()
            wait(futures)
            return {"times_the_ideal": round((time.monotonic() - start) / (4 * 5), 3)}

    return await asyncio.to_thread(measure)


async def waiting(count):
    """Two thirds of the tasks can run on the workers that join. The rest can run nowhere."""
    pools = {"cpu": {"memory": "2GiB"}, "gpu": {"memory": "8GiB", "gpus": 1}}
    rng, turns = random.Random(1), []

    def needs(key):
        return rng.choice([{"GPU": 1}, {"MEMORY": rng.uniform(1e8, 8e9)}, {"seat": 1}])

    async def watch():
        while True:
            before = time.thread_time()
            await asyncio.sleep(0)
            turns.append(time.thread_time() - before)
            before = time.thread_time()
            await asyncio.sleep(0.01)
            turns.append(time.thread_time() - before)

    async with (
        make_cluster("local", pools=pools, asynchronous=True) as cluster,
        Client(cluster, asynchronous=True) as client,
    ):
        with dask.annotate(resources=needs):
            futures = client.map(time.sleep, [3600] * int(count), pure=False)
        while len(cluster.scheduler.unrunnable) < len(futures):
            await asyncio.sleep(0.1)
        watcher, start = asyncio.ensure_future(watch()), time.thread_time()
        for pool in pools:
            cluster.adapt(pool=pool, maximum_jobs=2)
        began = time.monotonic()
        while time.monotonic() - began < 16 or len(cluster.scheduler.unrunnable) > 0.7 * len(
            futures
        ):
            await asyncio.sleep(0.2)
        watcher.cancel()
        return {"cpu_seconds": round(time.thread_time() - start, 2), "stall": round(max(turns), 3)}


if __name__ == "__main__":
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = folder
        work = {"uneven": uneven, "gpus": gpus, "waiting": waiting}[sys.argv[1]]
        print(json.dumps(asyncio.run(work(*sys.argv[2:]))))
