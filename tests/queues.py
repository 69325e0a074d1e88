"""Counts a scheduler's live jobs by its own commands, with no help from our plugins."""

import os
import re
import subprocess

import psutil

LISTINGS = {
    "slurm": ("squeue -h -r -o %i", r"^\d"),
    "sge": ("qstat -g d", r"^ +\d+ "),
    "lsf": ("bjobs -w", r"^\d"),
    "pbs": ("qstat -t", r"^\d+(\[\d+\])?\.\S+ .* [QRHEW] "),
    "torque": ("qstat -t", r"^\d+(\[\d+\])?\.\S+ .* [QRHEW] "),
    "cobalt": ("qstat", r"^ *\d+ "),
    "flux": ("flux jobs --no-header --format={id}", r"^\w"),
    "htcondor": ("condor_q -af JobStatus", r"^[^34]$"),
    "oar": ("oarstat -J", r'"state" :'),
    "drmaa": ("qstat -g d", r"^ +\d+ "),
}
HOLDS = {"slurm": "--hold", "sge": "-h", "lsf": "-H", "pbs": "-h", "cobalt": "-h"}
HOLDS |= {"torque": "-h", "htcondor": "hold = true", "oar": "--hold", "drmaa": "-h"}
HOLDS |= {"flux": "--urgency=0"}


def run(command):
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout


def count(scheduler, job_ids=()):
    if scheduler == "local":
        return sum(map(_is_running, job_ids))
    command, row = LISTINGS[scheduler]
    return len(re.findall(row, run(command), re.M))


def processes_with(*starts):
    """Those whose command line has, for each of these, a word that starts with it."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "ppid"], ad_value=())
        if all(any(w.startswith(str(s)) for w in process.info["cmdline"] or ()) for s in starts)
    ]


def keys_under(folder):
    """Unlike rglob, it does not mind folders being removed meanwhile."""
    return [name for _, _, names in os.walk(folder) for name in names if name.endswith(".pem")]


def _is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
