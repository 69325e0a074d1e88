"""The faults that a soak inflicts on the Slurm test bed, in a seeded order."""

import contextlib
import os
import random
import signal
import subprocess
import threading
from collections import Counter
from pathlib import Path

import psutil
from vitals import queue

COMMANDS = ("sbatch", "squeue", "scancel")
# A delay after the command has had its effect is the worse one: its answer may be lost.
WRAPPER = """#!/bin/sh
read -r before after <"$0.delays"
sleep "$before"
output=$("/usr/bin/${0##*/}" "$@")
status=$?
sleep "$after"
[ -z "$output" ] || printf '%s\\n' "$output"
exit $status
"""


class Mayhem(threading.Thread):
    def __init__(self, seed, folder):
        super().__init__()
        self.random, self.folder = random.Random(f"faults {seed}"), folder
        self.over, self.inflicted = threading.Event(), Counter()
        self.delay(0, 0)
        for name in COMMANDS:
            (folder / name).write_text(WRAPPER)
            (folder / name).chmod(0o755)
        os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"

    def run(self):
        faults = [self.kill_job, self.cancel_job, self.requeue_job, self.kill_worker]
        faults += [self.stop_controller, self.freeze_controller, self.slow_commands]
        faults += [self.silent_submits, self.fill_disk]
        while True:
            for fault in self.random.sample(faults, len(faults)):
                pause, luck = self.random.uniform(5, 35), self.random.random()
                if self.over.wait(pause):
                    return
                if fault(luck):
                    self.inflicted[fault.__name__] += 1

    def kill_job(self, luck):
        """As if its node had died: no process gets to say a word."""
        if script := pick(processes("slurm_script"), luck):
            with contextlib.suppress(psutil.Error):
                for process in [script, *script.children(recursive=True)]:
                    process.kill()
        return script

    def kill_worker(self, luck):
        """A job's processes share one command line. A worker is a child of its fork server."""
        alike = processes("dask_worker")
        parents = {process.pid: process.info["ppid"] for process in alike}
        workers = [process for process in alike if parents.get(parents[process.pid]) in parents]
        if worker := pick(workers, luck):
            with contextlib.suppress(psutil.Error):
                worker.kill()
        return worker

    def cancel_job(self, luck):
        return tell_slurm(["/usr/bin/scancel"], luck)

    def requeue_job(self, luck):
        return tell_slurm(["scontrol", "requeue"], luck)

    def stop_controller(self, luck):
        process = controller()
        process.terminate()
        process.wait()
        self.over.wait(10 + 50 * luck)
        subprocess.run(["slurmctld"], check=True, stdin=subprocess.DEVNULL)
        while queue() is None:
            pass
        return True

    def freeze_controller(self, luck):
        controller().send_signal(signal.SIGSTOP)
        self.over.wait(10 + 30 * luck)
        controller().send_signal(signal.SIGCONT)
        return True

    def slow_commands(self, luck):
        self.delay(round(5 * luck), round(25 * (1 - luck)))
        self.over.wait(45)
        self.delay(0, 0)
        return True

    def silent_submits(self, luck):
        self.delay(0, 60, ["sbatch"])
        self.over.wait(20 + 40 * luck)
        self.delay(0, 0)
        return True

    def fill_disk(self, luck):
        """The store's, which is small and the soak's own."""
        filler = Path(os.environ["SCRATCH"], "filler")
        with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
            while not self.over.wait(0.2):
                file.write(bytes(2**23))
        self.over.wait(10 + 30 * luck)
        filler.unlink()
        return True

    def delay(self, before, after, commands=COMMANDS):
        for name in commands:
            (self.folder / "next").write_text(f"{before} {after}\n")
            (self.folder / "next").replace(self.folder / f"{name}.delays")


def pick(choices, luck):
    return choices[int(luck * len(choices))] if choices else None


def processes(word):
    ours = psutil.process_iter(["cmdline", "ppid", "username"])
    found = [process for process in ours if process.info["username"] != "rival"]
    return [process for process in found if word in " ".join(process.info["cmdline"] or ())]


def tell_slurm(argv, luck):
    job = pick(queue("--states=RUNNING"), luck)
    return job and not subprocess.run([*argv, job], capture_output=True).returncode


def controller():
    return psutil.Process(int(Path(os.environ["TESTBED_DIR"], "slurmctld.pid").read_text()))
