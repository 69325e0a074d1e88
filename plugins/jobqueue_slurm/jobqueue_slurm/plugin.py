"""Slurm's hooks, in the order of a job's life.

An id is ``15`` or ``15_7``, followed by ``;cluster`` where sbatch names one.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from jobqueue_core import (
    Command,
    Dialogue,
    Failure,
    JobSpec,
    Result,
    Status,
    SubmitError,
    Syntax,
    Variables,
    hookimpl,
    quote,
)
from jobqueue_slurm import sacct, squeue

# Each node's whole share of the job, even beside another step, such as the one that we run in.
_LAUNCHER = "srun --ntasks-per-node=1 --whole --mem=0 --overlap --cpu-bind=none -K1 --export=ALL"
# From these, srun would take one task's share in place of the node's, and ignore --whole.
_PER_TASK = (
    "SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_CPUS_PER_GPU "
    "SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_GPU SLURM_GPU_BIND SLURM_TRES_BIND"
)
# A step that names no GPUs of its own still inherits the job's --gpus-per-task.
_ALL_GPUS = '${SLURM_GPUS_PER_TASK:+"--gpus-per-node=$SLURM_GPUS_ON_NODE"}'
# Steps get SIGTERM at the job's end, but also at the start of a grace time, while it is RUNNING.
# Until each node has answered that signal, it is listed as SIGNALING instead.
# The id of an array's last element lists all of the array.
_STILL_RUNS = "squeue -h -j $SLURM_JOB_ID -t RUNNING,SIGNALING -o %A | grep -qx $SLURM_JOB_ID"
_USE_GRACE_TIME = f"JOBQUEUE_OUTLAST_SIGTERM='{_STILL_RUNS}'"

_SETTINGS = {
    "name": Syntax.flag("-J", "--job-name"),
    "queue": Syntax.flag("-p", "--partition"),
    "account": Syntax.flag("-A", "--account"),
    "nodes": Syntax.flag("-N", "--nodes"),
    "tasks": Syntax.flag("-n", "--ntasks"),
    "tasks per node": Syntax.flag("--ntasks-per-node", "--tasks-per-node"),
    "hosts": Syntax.flag("-w", "--nodelist", "-F", "--nodefile"),
    "qos": Syntax.flag("-q", "--qos"),
    "constraint": Syntax.flag("-C", "--constraint"),
    "reservation": Syntax.flag("--reservation"),
    "exclusive": r"\s(--exclusive|--oversubscribe|-s)\b",
    "cores": Syntax.flag("-c", "--cpus-per-task", "--cpus-per-gpu"),
    "memory": Syntax.flag("--mem", "--mem-per-cpu", "--mem-per-gpu"),
    "walltime": Syntax.flag("-t", "--time"),
    "excluded nodes": Syntax.flag("-x", "--exclude"),
    "gpus": r"\s(?:--gres[=\s]+\S*gpu|--gpus|-G)\S*",
    "output": Syntax.flag("-o", "--output"),
    "error": Syntax.flag("-e", "--error"),
    "other resources": r"\s--gres[=\s]+(?!\S*gpu)(\S+)",
    "array": Syntax.flag("-a", "--array"),
    "clusters": Syntax.flag("-M", "--clusters", "--cluster"),
}

_FAILURES = {
    Failure.OUTAGE: r"Unable to contact slurm controller|Socket timed out|Zero Bytes were|"
    r"Connection (refused|reset|timed out)|Communication \w+ failure|Transport endpoint|"
    r"Message (send|receive) failure|in standby mode|Rate limit exceeded|Unexpected message",
    # An index beyond MaxArraySize is a limit too, since a smaller array passes.
    Failure.LIMIT: r"(Max|Grp)Submit\w*|Invalid job array specification|MaxJobCount|"
    r"Unable to create job record|temporarily (unable|unavailable|disabled)",
    Failure.GONE: r"already completing or completed|Invalid job id specified",
}


@dataclass(frozen=True)
class Options:
    """Slurm's own options, and its default walltime."""

    walltime: str = "30m"
    job_cpu: Annotated[int | None, "CPUs to ask for, if not `cores`."] = None
    job_mem: Annotated[str | None, "Value of `--mem`, if not `memory`."] = None
    qos: Annotated[str | None, "Quality of service."] = None
    constraint: Annotated[str | None, "Features that the nodes must have, such as `skylake`."] = (
        None
    )
    exclusive: Annotated[bool, "Share the nodes with no other job."] = False
    reservation: Annotated[str | None, "Reservation to run in."] = None


@hookimpl
def detect() -> Dialogue[bool]:
    result = yield Command(["sbatch", "--version"])
    return result.returncode == 0 and "slurm" in result.stdout.lower()


@hookimpl
def declare_options() -> type:
    return Options


@hookimpl
def directive_syntax() -> Syntax:
    return Syntax(prefix="#SBATCH", settings=_SETTINGS, bare_walltimes=("M", "M:S"))


@hookimpl
def adjust_job(job: JobSpec) -> JobSpec:
    if job.options.job_mem and "memory" not in job.user_settings:
        # So that the job holds its workers to what it is given.
        job = replace(job, user_settings={**job.user_settings, "memory": job.options.job_mem})
    return job.with_project_as_account()


@hookimpl
def build_header(job: JobSpec) -> list[str]:
    options, own = job.options, job.user_settings
    cpus = options.job_cpu or job.cores
    memory = options.job_mem or (job.memory and f"{job.memory_mib}M")
    gpus = f"{job.gpu_type}:{job.gpus}" if job.gpu_type else job.gpus
    index = "%a" if job.array_size > 1 else "1"
    # A backslash in the path would turn off %a. The script writes its own log regardless.
    log = "/dev/null" if "\\" in job.log_stem else f"{job.log_stem.replace('%', '%%')}-{index}.log"
    lines = [
        f"-J {_quote(job.unique_name, 'job_name')}",
        job.queue and f"-p {_quote(job.queue, 'queue')}",
        job.account and f"-A {_quote(job.account, 'account')}",
        f"-N {job.nodes}",
        # Beside -N, the user's tasks per node say how many there are in all.
        not (job.nodes > 1 and "tasks per node" in own) and f"-n {job.nodes}",
        f"--cpus-per-task={cpus}",
        memory and f"--mem={_quote(memory, 'job_mem')}",
        job.walltime and f"-t {job.walltime_clock}",
        own.get("walltime") == "unlimited" and "-t UNLIMITED",
        job.gpus and f"--gres=gpu:{gpus}",
        options.qos and f"--qos={_quote(options.qos, 'qos')}",
        options.constraint and f"--constraint={_quote(options.constraint, 'constraint')}",
        options.exclusive and "--exclusive",
        options.reservation and f"--reservation={_quote(options.reservation, 'reservation')}",
        f"-o {_quote(log, 'log_directory')}",
        "output" not in own and "--open-mode=append",
    ]
    return [f"#SBATCH {line}" for line in lines if line]


@hookimpl
def edit_header(job: JobSpec, lines: list[str]) -> list[str]:
    own = job.user_settings
    # Beside our one task, -N 1 says nothing new. Beside the user's, it would crowd them on a node.
    if "nodes" not in own and ("#SBATCH -n 1" not in lines or "hosts" in own):
        lines = [line for line in lines if line != "#SBATCH -N 1"]
    # Only the last --gres counts, and the last --exclude, so these repeat the user's.
    gpus = [line for line in lines if line.startswith("#SBATCH --gres=gpu:")]
    if gpus and "other resources" in own and "gpus" not in own:
        lines = [*lines, f"{gpus[0]},{own['other resources']}"]
    ours = [node for node in job.excluded_nodes if re.fullmatch(r"[\w.-]+", node, re.A)]
    theirs = own.get("excluded nodes", "")
    if ours and "/" not in theirs:  # That names a file of nodes, which cannot be added to.
        nodes = ",".join(filter(None, [theirs, *ours]))
        lines = [*lines, f"#SBATCH --exclude={_quote(nodes, 'job_extra_directives')}"]
    return lines


@hookimpl
def build_launcher(job: JobSpec) -> str:
    unset = " ".join(f"-u {name}" for name in _PER_TASK.split())
    size = f"--nodes={job.nodes} --ntasks={job.nodes}"
    return f"env {unset} {_USE_GRACE_TIME} {_LAUNCHER} {_ALL_GPUS} {size}"


@hookimpl
def submit_command(job: JobSpec, script: Path) -> Command:
    array = [f"--array=1-{job.array_size}"] if job.array_size > 1 else []
    # SBATCH_* variables beat directives, so those go that would undo what was asked for.
    asked = {
        "PARTITION": job.queue,
        "ACCOUNT": job.account,
        "TIMELIMIT": job.walltime,
        "MEM_PER_*": job.memory,
        "GRES": job.gpus,
        "QOS": job.options.qos,
        "CONSTRAINT": job.options.constraint,
        "RESERVATION": job.options.reservation,
        **dict.fromkeys(("ARRAY_INX", "OUTPUT", "ERROR", "OPEN_MODE", "WAIT"), True),
    }
    overrides = [f"SBATCH_{name}" for name, value in asked.items() if value]
    return Command(
        ["sbatch", "--parsable", f"--job-name={job.unique_name}", *array, str(script)],
        # Inside a job, its own values would be handed down to ours.
        env=dict.fromkeys(["SLURM_*", "SRUN_CPUS_PER_TASK", *overrides]),
        keep_env=("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_*"),
        stop_on="sleeping and retrying",  # At MaxJobCount, it would do so for two minutes.
    )


@hookimpl
def parse_job_id(result: Result) -> str:
    if result.returncode != 0:
        raise SubmitError(result.message)
    # A site's wrapper may drop --parsable.
    said = result.job_id(r"Submitted batch job (\d+(?: on cluster \S+)?)", r"(\d+(?:;[\w.-]+)?)")
    return said.replace(" on cluster ", ";")


@hookimpl
def classify_failure(result: Result) -> Failure | None:
    return result.classify(_FAILURES)


@hookimpl
def find_submission(job: JobSpec) -> Dialogue[list[str]]:
    return (yield from squeue.find(job.tag, job.user_settings.get("clusters", "")))


@hookimpl
def name_array_elements(job_id: str, first: int, last: int) -> str:
    number, semicolon, cluster = job_id.partition(";")
    elements = first if first == last else f"[{first}-{last}]"
    return f"{number}_{elements}{semicolon}{cluster}"


@hookimpl
def job_variables() -> Variables:
    by_cpu = "${SLURM_MEM_PER_CPU:-0} * ${SLURM_CPUS_ON_NODE:-1}"
    return Variables(
        job_id="${SLURM_JOB_ID:-}",
        nodes="${SLURM_JOB_NUM_NODES:-}",
        node="${SLURMD_NODENAME:-}",
        array_index="${SLURM_ARRAY_TASK_ID:-}",
        cores="${SLURM_CPUS_ON_NODE:-}",
        # Slurm's own list allows for a cgroup that renumbers them. Without GPUs, it is not Slurm's.
        gpu_ids="${SLURM_GPUS_ON_NODE:+${CUDA_VISIBLE_DEVICES:-}}",
        memory=f"$((${{SLURM_MEM_PER_NODE:-{by_cpu}}} * 1048576))",
    )


@hookimpl
def query_status(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    statuses: dict[str, Status] = {}
    for cluster, numbers in _by_cluster(job_ids).items():
        statuses |= yield from squeue.statuses(numbers, cluster)
    return statuses


@hookimpl
def query_history(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    statuses: dict[str, Status] = {}
    for cluster, numbers in _by_cluster(job_ids).items():
        statuses |= yield from sacct.statuses(numbers, cluster)
    return statuses


@hookimpl
def cancel(job_ids: Sequence[str]) -> list[Command]:
    # No filter, not even --me: beside an element's id, it would cancel the whole array.
    return [
        Command(["scancel", *squeue.on(cluster), *numbers], env={"SCANCEL_*": None})
        for cluster, numbers in _by_cluster(job_ids).items()
    ]


def _by_cluster(job_ids: Sequence[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for job_id in job_ids:
        number, _, cluster = job_id.partition(";")
        groups.setdefault(cluster, []).append(number)
    return groups


def _quote(value: str, option: str) -> str:
    return quote(value, option, refuse="", escape='\\"')
