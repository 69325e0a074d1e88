"""For tests of results on disk."""

import os
import signal

import numpy

from jobqueue_core.testing import wait_until

MIB = 2**20


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def give_up_jobs(cluster):
    cluster.scale(0)
    wait_until(lambda: all(job.ended_at for job in cluster.jobs))


def kill_jobs(cluster):
    live = [job for job in cluster.jobs if not job.ended_at]
    workers = {name for job in live for name in job.workers}
    for job in live:
        os.killpg(int(job.id), signal.SIGKILL)
    wait_until(lambda: workers.isdisjoint(ws.name for ws in [*cluster.scheduler.workers.values()]))


def is_parked(cluster, future):
    result = cluster.scheduler.tasks.get(future.key)
    return result is not None and cluster.scheduler.plugins["jobqueue-parking"].has(result)


def is_on_a_worker(client, key):
    return any(client.run(lambda dask_worker: key in dask_worker.data).values())


def counting(folder):
    """A task that notes each of its runs."""

    def counted(number, size=1, seconds=0):
        import time

        with (folder / "runs").open("a") as runs:
            runs.write(f"{number}\n")
        time.sleep(seconds)
        return numpy.full(size, number, dtype="uint8")

    counted.runs = lambda: sorted(map(int, (folder / "runs").read_text().split()))
    return counted


def failing_writes(code):
    """For ``client.run``."""

    def install():
        def fsync(descriptor):
            raise OSError(code, os.strerror(code))

        os.fsync = fsync

    return install
