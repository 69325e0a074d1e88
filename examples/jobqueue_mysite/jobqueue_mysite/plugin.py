"""What sites used to subclass dask-jobqueue for, one hook to a need."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from jobqueue_core import Command, ConfigError, JobSpec, hookimpl

GIB_PER_CORE = 4


@dataclass(frozen=True)
class Options:
    # New defaults. The firewall opens only these ports, and only the nodes have InfiniBand.
    queue: str = "batch"
    walltime: str = "1h"
    scheduler_port: str = "8786:8799"
    worker_port: str = "10000:10100"
    local_directory: str = "/scratch/$USER"
    blas_threads: int = 1
    # A site's own programs. `contact_address` and `security` can be given defaults just so.
    cancel_command: str = "/opt/mysite/bin/cancel"
    # Options of its own.
    image: Annotated[Path | None, "Container in which the workers run."] = None
    stage: Annotated[tuple[Path, ...], "Files to copy to the node's scratch first."] = ()
    preload: Annotated[str | None, "Module that each worker imports."] = None


@hookimpl
def extends():
    return "slurm"


@hookimpl
def detect():
    result = yield Command(["hostname", "-f"])
    return result.stdout.strip().endswith(".mysite.example.org")


@hookimpl
def declare_options():
    return Options


@hookimpl
def inspect_site(job: JobSpec):
    """Defaults that depend on other options, or on the site's answers."""
    own = job.options
    account = yield Command(["/opt/mysite/bin/default-account"])
    return {
        "account": account.stdout.strip() or None,
        "memory": f"{GIB_PER_CORE * job.cores}GiB",
        "python": own.image and f"apptainer exec {shlex.quote(str(own.image))} python",
        "job_script_prologue": [f'cp {shlex.quote(str(path))} "$TMPDIR"' for path in own.stage],
        "worker_extra_args": own.preload and ["--preload", shlex.quote(own.preload)],
    }


@hookimpl
def adjust_job(job: JobSpec):
    minutes = job.effective.walltime_minutes  # The user's own --time counts too.
    if job.gpus and (minutes is None or minutes > 12 * 60):
        raise ConfigError("At mysite, GPU jobs run for at most 12 hours.")
    return replace(job, queue="gpu") if job.gpus else job


@hookimpl
def edit_header(lines: list[str]):
    """The site forbids --open-mode, and wants to know what its jobs are."""
    return [*(line for line in lines if "--open-mode" not in line), "#SBATCH --comment=dask"]


@hookimpl(wrapper=True)
def submit_command():
    command = yield
    return replace(command, env={**command.env, "MYSITE_TOOL": "jobqueue"})
