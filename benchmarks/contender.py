"""One measurement of one contender, printed as JSON: ``contender.py WORK CONTENDER``."""

import json
import logging
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy
import psutil
from distributed import Client, wait

FORKSERVER = "export DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD=forkserver"
IDLE_SECONDS = 5


def cluster_of(contender, *prologue, **options):
    options["job_script_prologue"] = ["export BEGAN=$EPOCHREALTIME", *prologue]
    if contender.startswith("jobqueue"):
        from jobqueue_core import make_cluster

        return make_cluster("slurm", **options)
    from dask_jobqueue import SLURMCluster

    if "tuned" in contender:
        options["job_script_prologue"].append(FORKSERVER)
        options |= {"security": True, "worker_extra_args": ["--no-dashboard"]}
    return SLURMCluster(**options)


def seconds_until(condition, start, pause=0.005):
    while not condition():
        time.sleep(pause)
    return time.perf_counter() - start


class Controller:
    """Follows slurmctld's log, so that watching the queue does not load it."""

    def __init__(self):
        self.log = Path(os.environ["TESTBED_DIR"], "slurmctld.log").open()  # noqa: SIM115
        self.log.seek(0, os.SEEK_END)
        self.submissions = 0

    def has_taken(self, submissions):
        self.submissions += self.log.read().count("_slurm_rpc_submit_batch_job: JobId")
        return self.submissions >= submissions


def queued():
    return len(subprocess.check_output(["squeue", "-h", "-r", "-o", "%i"]).split())


def count_commands():
    """Every program that this process starts from now on, by name."""
    started = []
    sys.addaudithook(
        lambda event, args: event == "subprocess.Popen" and started.append(str(args[1]))
    )
    return lambda: sum(
        any(c in argv for c in ("sbatch", "squeue", "scancel", "scontrol")) for argv in started
    )


def queue_500(contender):
    later, controller = "--begin=now+1hour", Controller()
    if contender == "floor":
        start = time.perf_counter()
        argv = ["sbatch", "--parsable", "--array=1-500", later, "--wrap", "true"]
        job = subprocess.check_output(argv, text=True).strip()
        submit = time.perf_counter() - start
        assert queued() == 500
        start = time.perf_counter()
        subprocess.run(["scancel", job], check=True)
        return {"submit": submit, "close": time.perf_counter() - start, "commands": 2}
    cluster = cluster_of(contender, cores=1, memory="1GiB", job_extra_directives=[later])
    commands = count_commands()
    start = time.perf_counter()
    cluster.scale(jobs=500)
    submissions = 1 if contender.startswith("jobqueue") else 500
    submit = seconds_until(lambda: controller.has_taken(submissions), start, pause=0.001)
    assert queued() == 500
    start = time.perf_counter()
    cluster.close()
    close = time.perf_counter() - start
    assert queued() == 0
    return {"submit": submit, "close": close, "commands": commands() - 2}  # Less our own squeues.


def start_workers(contender, jobs=4, processes=8):
    before = {process.pid for process in psutil.process_iter()}
    cluster = cluster_of(contender, cores=processes, processes=processes, memory=f"{processes}GiB")
    with cluster, Client(cluster) as client:
        time.sleep(random.random())  # Slurm starts jobs once a second: favour nobody.
        start = time.perf_counter()
        cluster.scale(jobs=jobs)
        if jobs == 1:
            began = client.submit(lambda: float(os.environ["BEGAN"])).result()
            return {"first_task": time.perf_counter() - start, "in_job": time.time() - began}
        seconds = seconds_until(lambda: len(cluster.scheduler.workers) == jobs * processes, start)
        client.wait_for_workers(jobs * processes)
        ours = [p for p in psutil.process_iter() if p.pid not in before and "slurm" not in p.name()]
        memory = sum(process.memory_full_info().pss for process in ours) / 2**20
        everybody = [psutil.Process(), *ours]
        figures = {"start": seconds, "start_cpu": cpu_of(ours), "memory": memory}
        start, cpu = time.perf_counter(), cpu_of(everybody)
        wait(client.map(abs, range(3000)))
        figures |= {"tasks": time.perf_counter() - start, "tasks_cpu": cpu_of(everybody) - cpu}
        time.sleep(4)
        cpu = cpu_of(everybody)
        time.sleep(IDLE_SECONDS)
        return figures | {"idle_cores": (cpu_of(everybody) - cpu) / IDLE_SECONDS}


def cpu_of(processes):
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def count_opens(contender):
    """The files that one job of 8 workers opens, or tries to, until all have connected."""
    trace = Path("trace").absolute()
    attach = f"strace -f -qq -e trace=open,openat -o {trace} -p $$ & sleep 1"
    with cluster_of(contender, attach, cores=8, processes=8, memory="8GiB") as cluster:
        cluster.scale(jobs=1)
        cluster.wait_for_workers(8)
        paths = re.findall(r'open\w*\([^"]*"([^"]+)"', trace.read_text())
    return {"opens": sum(not path.startswith(("/proc", "/sys", "/dev")) for path in paths)}


def transfer(contender):
    """Megabytes a second, and for each second of CPU, as one worker fetches from another."""
    options = {"security": False} if "tcp" in contender else {}
    cluster = cluster_of(contender, cores=2, processes=2, memory="8GiB", **options)
    with cluster, Client(cluster) as client:
        cluster.scale(jobs=1)
        client.wait_for_workers(2)
        sender, receiver = client.nthreads()
        rates, per_cpu = [], []
        for _ in range(7):
            array = client.submit(numpy.ones, 2**23, workers=[sender], pure=False)
            wait(array)
            cpu, start = sum(client.run(time.process_time).values()), time.perf_counter()
            client.submit(len, array, workers=[receiver]).result()
            rates.append(2**26 / 1e6 / (time.perf_counter() - start))
            per_cpu.append(2**26 / 1e6 / (sum(client.run(time.process_time).values()) - cpu))
        return {"rate": statistics.median(rates), "per_cpu": statistics.median(per_cpu)}


WORKS = {
    "queue": queue_500,
    "start": start_workers,
    "single": lambda contender: start_workers(contender, 1, 1),
    "opens": count_opens,
    "transfer": transfer,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    sys.unraisablehook = lambda _: None  # The peer's key files complain once the folder is gone.
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = folder
        print(json.dumps(WORKS[sys.argv[1]](sys.argv[2])))
        seconds_until(lambda: not queued(), 0, pause=0.2)
