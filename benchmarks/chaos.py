"""A campaign under random faults: ``chaos.py MINUTES SEED [leak]``, as ``soak`` runs it.

Its owner is killed a few times at first, and once at the end. The one in between is watched for
growth. With ``leak``, that is given something of each kind to keep, and the run must fail for it.
"""

import asyncio
import contextlib
import gc
import json
import logging
import os
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import psutil
from distributed import Client, get_worker
from mayhem import Mayhem
from vitals import Vitals, leftovers, queue, vitals_now

from jobqueue_core import make_cluster
from jobqueue_core.detached import status_of
from jobqueue_core.detached.files import ClusterFiles, Record

MOST_JOBS = {"small": 3, "large": 1}
OPTIONS = {
    "name": "soak",
    "detach": True,
    "pools": {"small": {"memory": "1GiB"}, "large": {"memory": "4GiB"}},
    "cores": 2,
    "walltime": "2m",
    "command_timeout": "15s",
    "queue": "low",
    "job_cpu": 16,  # As large as the rival's jobs, so that they wait.
    "max_core_hours": 1.5,
}
LONGEST_ROUND, BUDGET_STEP, SECRET, CALLS_AT_ONCE = 1200, 1.5, 1729, 4
# Dask bounds these, but they would take an hour or more to fill.
SHORT_HISTORIES = {
    "distributed.admin.log-length": 50,
    "distributed.admin.low-level-log-length": 50,
    "distributed.admin.system-monitor.log-length": 50,
    "distributed.diagnostics.computations.max-history": 2,
    "distributed.scheduler.events-cleanup-delay": "30s",
}
# The owner is killed at these fractions of the run.
KILLS = (0.1, 0.2, 1)
# The cluster is meant to stop at these, and a user who knows better adapts again.
DELIBERATE_STOPS = "somebody wants these jobs gone|keep ending within a minute"


def slow_square(number, seconds, is_large):
    time.sleep(seconds)
    if is_large and get_worker().memory_manager.memory_limit < 2**30:
        held = b"x" * 600 * 2**20
        time.sleep(60)  # Its nanny ends it.
        return len(held)
    return number**2


async def pause():
    await asyncio.sleep(2)


def leak(dask_scheduler):
    folder = Path(os.environ["XDG_STATE_HOME"], "jobqueue")
    file = tempfile.NamedTemporaryFile(dir=folder)  # noqa: SIM115
    vars(dask_scheduler).setdefault("leaked", []).append((file, b"x" * 2**20))
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def owners_vitals(dask_scheduler, kept):
    """Without the file of the result that is kept. After a full disk, that is a new one."""
    vitals, store = vitals_now(), dask_scheduler.plugins["jobqueue-parking"]._store
    if (place := store.place_of.get(kept)) and place.name in vitals["files"]:
        vitals["files"].remove(place.name)
    return vitals


class Run:
    def __init__(self, seed, minutes, leaks):
        self.random, self.leaks = random.Random(f"work {seed}"), leaks
        self.counts, self.vitals, self.problems = Counter(), Vitals(), []
        self.kills = [time.monotonic() + 60 * minutes * part for part in KILLS]
        self.earlier_jobs, self.most_jobs = set(), 0
        self.connect()

    def connect(self):
        self.cluster = make_cluster("slurm", **OPTIONS)
        self.client, self.is_warm = Client(self.cluster), False
        # A client opens one more connection whenever two of its calls first overlap, and keeps it.
        with ThreadPoolExecutor(CALLS_AT_ONCE) as threads:
            list(threads.map(self.client.run_on_scheduler, [pause] * CALLS_AT_ONCE))

    def adapt(self):
        for pool, jobs in MOST_JOBS.items():
            self.cluster.adapt(pool=pool, maximum_jobs=jobs)

    def work(self):
        self.adapt()
        self.client.publish_dataset(scattered=self.client.scatter(SECRET))
        self.kept = self.client.get_dataset("scattered").key
        while not status_of("soak")["bytes"]:
            time.sleep(1)
        while self.kills:
            self.round()
            self.watch(self.random.choice([0, 0, 2, 20]))

    def round(self):
        """An array and the scattered value must outlive the jobs that made them."""
        tasks, side = self.random.randint(10, 60), self.random.choice([400, 800, 1200])
        # A new owner starts some of its threads only once it has used each pool.
        large = self.random.randrange(3 * tasks if self.is_warm else tasks)
        self.is_warm = True
        squares = [
            dask.delayed(slow_square)(n, self.random.uniform(0.2, 4), n == large)
            for n in range(tasks)
        ]
        first, shape = self.counts["tasks"], (side, side)
        rows = da.arange(first, first + side**2, chunks=side**2 // 8).reshape(shape)
        held = self.client.persist(rows.rechunk((side, side // 8), method="p2p"))
        summed = dask.delayed(sum)(squares, self.client.get_dataset("scattered"))
        self.client.publish_dataset(
            total=self.client.compute(held.sum() + da.from_delayed(summed, (), int))
        )
        del held, summed
        if not self.watch(LONGEST_ROUND, until=self.has_total):
            raise TimeoutError(f"A round hangs: {status_of('soak')} {self.cluster.jobs[-4:]}")
        right = sum(range(first, first + side**2)) + sum(n**2 for n in range(tasks)) + SECRET
        self.counts["right" if self.total == right else "wrong"] += 1
        self.counts.update(tasks=tasks, moves=int(large < tasks))
        self.client.unpublish_dataset("total")
        gc.collect()  # A time-out's traceback holds a future, and so its result's file.

    def has_total(self):
        if (status := status_of("soak"))["failed"]:
            raise RuntimeError(status["errors"])
        with contextlib.suppress(TimeoutError):
            if not (total := self.client.get_dataset("total")).exception(1):
                self.total = total.result(60)
                return True
        return False

    def watch(self, seconds, until=lambda: False):
        end = time.monotonic() + seconds
        while not (is_done := until()) and time.monotonic() < end:
            if self.kills and time.monotonic() >= self.kills[0]:
                self.kill_owner()
            self.go_on_if_stopped()
            self.count_jobs()
            if self.leaks:
                self.client.run_on_scheduler(leak)
            if len(self.kills) == 1:
                self.vitals.sample(self.client.run_on_scheduler(owners_vitals, kept=self.kept))
            time.sleep(3)
        return is_done

    def kill_owner(self):
        self.earlier_jobs |= {job.id for job in self.cluster.jobs} | set(queue() or ())
        self.client.close()
        psutil.Process(ClusterFiles.of("soak").read(Record.OWNER)["pid"]).kill()
        del self.kills[0]
        self.counts["resumes"] += 1
        self.connect()

    def go_on_if_stopped(self):
        report = self.cluster.report()
        if report.core_hours > report.max_core_hours:
            self.problems.append(f"{report.core_hours} core-hours of {report.max_core_hours}")
        if (status := status_of("soak"))["is_spent"]:
            if status["max_core_hours"] == report.max_core_hours:
                self.counts["budgets"] += 1
                self.cluster.max_core_hours += BUDGET_STEP
        elif status["stopped"]:
            if not re.search(DELIBERATE_STOPS, status["stopped"]):
                raise RuntimeError(status["stopped"])
            self.counts["stops"] += 1
            self.adapt()

    def count_jobs(self):
        # Slurm goes on listing a job that exited while the controller was away.
        listed = set(queue("--states=PD,R") or ()) - self.earlier_jobs
        jobs = self.cluster.jobs
        listed -= {job.id for job in jobs if job.exit_code is not None}
        self.most_jobs = max(self.most_jobs, len(listed))
        if len(listed) > sum(MOST_JOBS.values()):
            ours = [(job.id, job.state, job.exit_code, job.reason) for job in jobs[-8:]]
            self.problems.append(f"too many jobs: {listed}, and the cluster has {ours}")


def main(minutes, seed, leaks, folder):
    os.chdir(folder)
    os.environ["XDG_STATE_HOME"] = str(folder)
    logging.basicConfig(filename=folder / "log", level="INFO", format="%(asctime)s %(message)s")
    logging.getLogger("distributed").handlers = [logging.FileHandler(folder / "dask.log")]
    dask.config.set(SHORT_HISTORIES)
    mayhem, run = Mayhem(seed, folder), Run(seed, minutes, leaks)
    mayhem.start()
    try:
        run.work()
    finally:
        mayhem.over.set()
        mayhem.join()
        report = run.cluster.report()
        run.client.close()
        run.cluster.shutdown()
    left, log = leftovers(), ClusterFiles.of("soak").log.read_text()
    figures = {
        "seed": seed,
        **run.counts,
        "faults": mayhem.inflicted,
        "jobs": sum(pool.jobs_submitted for pool in report.pools.values()),
        "most_jobs": run.most_jobs,
        "left": left,
        **run.vitals.by_thirds(),
    }
    print(json.dumps(figures))
    problems = [
        *["a wrong result"] * run.counts["wrong"],
        *run.problems[:5],
        *["an internal error"] * ("Internal error" in log),
        *left,
        *run.vitals.growing(),
    ]
    return f"Seed {seed} failed: {problems}" if problems else 0


if __name__ == "__main__":
    folder = Path(tempfile.mkdtemp(prefix="jobqueue-soak-"))
    print(f"Seed {sys.argv[2]} logs to {folder}", file=sys.stderr)
    sys.exit(main(float(sys.argv[1]), int(sys.argv[2]), "leak" in sys.argv, folder))
