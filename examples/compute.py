"""Sums an array on three jobs: ``compute.py [SCHEDULER]``."""

import sys

import dask.array as da
from dask.distributed import Client

from jobqueue_core import make_cluster

scheduler = sys.argv[1] if sys.argv[1:] else "local"

with make_cluster(scheduler, cores=1, memory="1GiB", walltime="10m") as cluster:
    cluster.scale(jobs=3)
    with Client(cluster) as client:
        client.wait_for_workers(3)
        print("sum:", da.ones((4000, 4000), chunks=1000).sum().compute())

for job in cluster.jobs:
    print(f"job {job.id}: {job.state}, exit code {job.exit_code}")
