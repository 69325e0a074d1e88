"""A campaign that outlasts its owners, printed as JSON.

``campaign.py busy`` needs the busy test bed: see ``benchmarks/busy``. ``campaign.py large COUNT``
times that many trivial tasks on `local`, with and without saving, and then a resume.
"""

import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import dask.array
import numpy
import psutil
from distributed import Client

from jobqueue_core import connect, make_cluster
from jobqueue_core.detached import status_of
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.testing import wait_until

TASKS, TASK_SECONDS, ROWS = 3000, 6, 200
JOB = {"cores": 16, "processes": 1, "memory": "8GiB", "walltime": "00:02:00", "queue": "low"}


def task(number, record):
    with open(record, "a") as file:
        file.write(f"{number}\n")
    time.sleep(TASK_SECONDS)
    return number


def kill_owner(name):
    process = psutil.Process(ClusterFiles.of(name).read(Record.OWNER)["pid"])
    process.kill()
    wait_until(lambda: status_of(name)["state"] == "resting")


def busy():
    record, values = Path("record").absolute(), numpy.arange(ROWS**2).reshape(ROWS, ROWS)

    def read(block):
        return block + 0 * task(TASKS + block[0, 0], record)

    def runs():
        return Counter(record.read_text().split()) if record.exists() else Counter()

    rows = dask.array.from_array(values, chunks=(1, ROWS)).map_blocks(read, meta=values[:0, :0])
    own = {"cores": 1, "memory": "4GiB", "walltime": "00:03:00", "queue": "normal"}
    start = time.monotonic()
    with make_cluster("slurm", name="busy", scheduler_job=own, **JOB) as cluster:
        cluster.adapt(maximum_jobs=4)
        with Client(cluster) as client:
            total = client.submit(sum, client.map(task, range(TASKS), record=record))
            columns = rows.rechunk((ROWS, 1), method="p2p", block_size_limit=1).persist()
            client.publish_dataset(total=total, columns=columns)
    while (status := status_of("busy"))["state"] != "resting":
        if len(runs()) > TASKS / 3 and status["state"] == "running" and status["running"] > 16:
            break
        time.sleep(2)
    job = ClusterFiles.of("busy").read(Record.JOB)["id"]
    for process in psutil.process_iter(["cmdline"]):  # Its node has process ids of its own.
        if {"owner", str(ClusterFiles.of("busy").path)} <= set(process.info["cmdline"] or ()):
            process.kill()
    waited = subprocess.run(
        [Path(sys.executable).with_name("jobqueue"), "wait", "busy"], check=False
    )
    seconds, cluster = time.monotonic() - start, connect("busy")
    with Client(cluster) as client:
        right = client.get_dataset("total").result() == sum(range(TASKS))
        right &= bool((client.get_dataset("columns").compute() == values).all())
    cluster.shutdown()
    time.sleep(10)  # For the accounting.
    argv = ["sacct", "--allocations", "-nP", "--user=root", "--format=CPUTimeRaw,JobName,State"]
    rows = [line.split("|") for line in subprocess.check_output(argv, text=True).splitlines()]
    billed = sum(int(row[0]) for row in rows)
    return {
        "right": right and not waited.returncode,
        "seconds": round(seconds),
        "killed": job,
        "scheduler_jobs": [row[2] for row in rows if row[1].startswith("dask-scheduler")],
        "ran_twice_%": round(100 * sum(n > 1 for n in runs().values()) / len(runs()), 2),
        "sacct_core_seconds": billed,
        "report_core_seconds": round(cluster.report().core_hours * 3600),
    }


def timed(name, count, *, is_saved):
    """Both clusters are detached. Only one publishes its result, and so has a campaign."""
    cluster = make_cluster("local", name=name, detach=True, cores=2, processes=1, n_workers=1)
    with Client(cluster) as client:
        client.wait_for_workers(1)
        owner = psutil.Process(ClusterFiles.of(name).read(Record.OWNER)["pid"])
        start, cpu = time.perf_counter(), sum(owner.cpu_times())
        parts = [dask.delayed(abs)(-number) for number in range(count)]
        sums = [dask.delayed(sum)(parts[at : at + 100]) for at in range(0, count, 100)]
        total = client.compute(dask.delayed(sum)(sums), optimize_graph=False)
        if is_saved:
            client.publish_dataset(total=total)
        assert total.result() == sum(range(count))
        figures = time.perf_counter() - start, sum(owner.cpu_times()) - cpu
    cluster.shutdown()
    return figures


def large(count, rounds=1):
    count, figures = int(count), {True: [], False: []}
    for number in range(int(rounds)):
        for is_saved in (number % 2 == 0, number % 2 == 1):
            figures[is_saved].append(timed("timed", count, is_saved=is_saved))
    with make_cluster("local", name="large", detach=True) as cluster, Client(cluster) as client:
        client.publish_dataset(total=client.submit(sum, client.map(abs, range(count))))
    size = ClusterFiles.of("large").journal.stat().st_size
    kill_owner("large")
    start = time.perf_counter()
    cluster = connect("large")
    resume = time.perf_counter() - start
    assert status_of("large")["waiting"] == count + 1
    cluster.shutdown()
    medians = {
        is_saved: [round(statistics.median(f), 2) for f in zip(*each, strict=True)]
        for is_saved, each in figures.items()
    }
    return {
        "seconds_and_owners_cpu": {"saved": medians[True], "not saved": medians[False]},
        "resume_seconds": round(resume, 1),
        "journal_mib": round(size / 2**20, 1),
    }


if __name__ == "__main__":
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = folder
        print(json.dumps({"busy": busy, "large": large}[sys.argv[1]](*sys.argv[2:])))
