"""Seeded set-ups in dask-jobqueue's words, and the scripts that it makes of them."""

import json
import os
import random
import subprocess
import sys

# For a longer search by hand.
MORE = int(os.environ.get("DIFFERENTIAL_TIMES", "1"))

_COMMON = {
    "processes": [1, 2, 3, 4, 12],
    "job_name": ["analysis", "run_2"],
    "death_timeout": [30, "120", "5m"],
    "local_directory": ["/tmp", "$TMPDIR"],
    "log_directory": ["logs"],
    "python": ["python3", "singularity exec a.sif python"],
    "worker_extra_args": [["--lifetime", "55m"], ["--nworkers 2"], ["--name", "w$RANDOM"]],
    "job_script_prologue": [["export A=1", "module load x"], []],
}
_SHEBANGS = ["#!/bin/bash -l", "#!/bin/sh", "#!/bin/tcsh"]
_PBS = {
    "queue": ["batch"],
    "account": ["ab12"],
    "shebang": _SHEBANGS,
    "walltime": ["01:00:00", "36:00:00", "90:00", 600],
    "resource_spec": [
        "select=1:ncpus=8:mem=20GB",
        "select=2:ncpus=4:mpiprocs=4",
        "nodes=1:ppn=4",
        "ncpus=4,mem=8gb",
        "nodes=2:ppn=2,walltime=02:00:00",
    ],
    "job_directives_skip": [["select"], ["walltime"], ["-N"]],
    "job_extra_directives": [
        "-l walltime=03:00:00",
        "-l select=3:ncpus=2:mem=1gb",
        "-l ncpus=6",
        "-l mem=12gb",
        "-l place=scatter",
        "-l storage=gdata/ab12",
        "-V",
        "-j oe",
        "-o own.log",
    ],
}
_OWN = {
    "slurm": {
        "queue": ["normal"],
        "account": ["ab12"],
        "shebang": _SHEBANGS,
        "walltime": ["01:00:00", "0-12", "0-02:30:00", "90", 45, "5:30", "UNLIMITED", "0"],
        "job_cpu": [1, 16],
        "job_mem": ["10G", "2000", "0"],
        "job_directives_skip": [
            ["--mem"],
            ["-n 1"],
            ["--cpus-per-task", "--mem="],
            ["-t "],
            ["-J"],
        ],
        "job_extra_directives": [
            "--ntasks=4",
            "-n 2",
            "--ntasks-per-node=2",
            "-N 1",
            "--nodes=2",
            "-c 6",
            "--mem=7G",
            "--mem-per-cpu=500M",
            "--time=02:00:00",
            "--exclusive",
            "--gres=gpu:1",
            "--qos=low --nice=5",
            "-o own-%j.log",
            "-J mine",
            "--array=1-2",
        ],
    },
    "sge": {
        "queue": ["all.q"],
        "shebang": _SHEBANGS,
        "walltime": ["01:00:00", "7200", 600, "1::", "INFINITY"],
        "resource_spec": ["mem_free=32G", "h_vmem=4G,mem_free=2G", "h_rt=900", "gpu=1", "arch=*"],
        "job_directives_skip": [["h_rt"], ["-cwd"], ["-j y"]],
        "job_extra_directives": [
            "-pe smp 4",
            "-l h_vmem=3G",
            "-l mem_free=1G",
            "-l h_rt=02:00:00",
            "-V",
            "-S /bin/bash",
            "-o own.log",
            "-t 1-2",
        ],
    },
    "pbs": _PBS,
    "moab": _PBS,
    "lsf": {
        "queue": ["normal"],
        "project": ["ab12"],
        "shebang": _SHEBANGS,
        "walltime": ["01:00", "48:00", "90", 45],
        "ncpus": [1, 16],
        "mem": [5_000_000_000, 64_000_000_000],
        "use_stdin": [True, False],
        "job_directives_skip": [["-M"], ["span"], ["-R"], ["-W"], ["-n ", "-R", "-M"]],
        "job_extra_directives": [
            "-n 6",
            "-M 9000",
            "-W 2:00",
            '-R "rusage[mem=3000]"',
            '-R "rusage[lic=1:duration=2]"',
            '-R "select[avx2]"',
            '-R "span[ptile=2]"',
            "-o own.%J",
            "-x",
        ],
    },
    "htcondor": {
        "disk": ["1GB", "20 GiB", "100MB"],
        "job_directives_skip": [["batch_name"], ["RequestDisk"], ["RequestMemory"]],
        "job_extra_directives": [
            ("request_cpus", 6),
            ("RequestMemory", "3GB"),
            ("RequestCpus", "MY.DaskWorkerCores"),
            ("MY.DaskWorkerCores", 5),
            ("+MaxRuntime", 3600),
            ("+JobFlavour", '"workday"'),
            ("getenv", True),
            ("output", "own.$(ClusterId)"),
            ("arguments", "x"),
        ],
    },
    "oar": {
        "queue": ["default"],
        "project": ["ab12"],
        "shebang": _SHEBANGS,
        "walltime": ["01:00:00", "2", "1:30", 3],
        "resource_spec": ["/nodes=2/core=4", "/nodes=1", "/core=3"],
        "memory_per_core_property_name": ["memcore", "not_applicable"],
        "job_directives_skip": [["-l"], ["-n"]],
        "job_extra_directives": [
            "-t besteffort",
            "-p cluster='a'",
            "-l /nodes=1/core=5,walltime=4:00:00",
            "-O own.log",
        ],
    },
}
SCHEDULERS = tuple(_OWN)

# In a process of its own, because importing it writes a file and changes the Dask config.
_THEIRS = """
import json, sys, warnings, dask, dask_jobqueue
assert dask_jobqueue.__version__ == "0.9.0"
warnings.simplefilter("ignore")
classes = [getattr(dask_jobqueue, n) for n in dir(dask_jobqueue) if n.endswith("Cluster")]
jobs = {c.job_cls.config_name: c.job_cls for c in classes if hasattr(c, "job_cls")}
scripts = []
for case in json.load(sys.stdin):
    name = case["scheduler"]
    with dask.config.set({f"jobqueue.{name}.{key}": v for key, v in case["config"].items()}):
        try:
            scripts.append(jobs[name]("tcp://127.0.0.1:1", "w", **case["keywords"]).job_script())
        except (ValueError, TypeError, KeyError):
            scripts.append(None)
print(json.dumps(scripts))
"""


def generate(scheduler, count):
    chance = random.Random(scheduler)
    return [_case(scheduler, chance) for _ in range(count * MORE)]


def _case(scheduler, chance):
    choices = _COMMON | _OWN[scheduler]
    options = {
        "cores": chance.choice([1, 1, 2, 4, 7, 8, 16]),
        "memory": chance.choice(["2GB", "24 GB", "500MB", "16GiB", "1.5G", "100 GiB", 3 * 10**9]),
    }
    for name, values in choices.items():
        if name != "job_extra_directives" and (name == "disk" or chance.random() < 0.3):
            options[name] = chance.choice(values)
    own = chance.sample(choices["job_extra_directives"], chance.choice([0, 1, 1, 2, 3]))
    options["job_extra_directives"] = dict(own) if scheduler == "htcondor" else own
    if scheduler == "lsf":
        options["lsf_units"] = "mb"
    config = {name: options.pop(name) for name in list(options) if chance.random() < 0.2}
    if "job_name" in config:
        config["name"] = config.pop("job_name")
    if isinstance(config.get("job_extra_directives"), list) and chance.random() < 0.5:
        config["job_extra_directives"] = dict.fromkeys(own)  # Braces in YAML.
    if "walltime" in choices and chance.random() < 0.1:
        config["walltime"] = None
    return {"scheduler": scheduler, "keywords": options, "config": config}


def their_scripts(cases, folder):
    """None for each case that dask-jobqueue itself refuses."""
    argv, home = [sys.executable, "-c", _THEIRS], {"HOME": str(folder)}
    text = json.dumps(cases)
    return json.loads(subprocess.check_output(argv, input=text, text=True, env=home, cwd=folder))
