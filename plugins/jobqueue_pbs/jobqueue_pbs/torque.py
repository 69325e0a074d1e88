"""Where Torque differs from PBS. It follows Torque's manual, and has not been run on one."""

from __future__ import annotations

import re
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

from jobqueue_core import Command, ConfigError, Dialogue, JobSpec, Status, Variables, hookimpl
from jobqueue_pbs import plugin as pbs
from jobqueue_pbs import qstat


@hookimpl
def extends() -> str:
    return "pbs"


@hookimpl
def detect() -> Dialogue[bool]:
    result = yield Command(["qstat", "--version"])
    return bool(re.match(r"(?i)version: \d", result.stdout + result.stderr))


@hookimpl
def inspect_site() -> dict[str, object]:
    return {"launcher": "pbsdsh -u"}


@hookimpl
def build_header(job: JobSpec) -> list[str]:
    if job.options.pbs_project:
        raise ConfigError("pbs_project gives -P, which on Torque names a user. Use account=.")
    nodes = f"nodes={job.nodes}:ppn={job.cores}" + (f":gpus={job.gpus}" if job.gpus else "")
    memory = [f"mem={job.memory_mib * job.nodes}mb"] if job.memory_mib else []  # For the whole job.
    return pbs.directives(job, [nodes, *memory], "array")  # Torque appends the index itself.


@hookimpl
def submit_command(job: JobSpec, script: Path) -> Command:
    array = ["-t", f"1-{job.array_size}"] if job.array_size > 1 else []
    return Command(["qsub", "-N", job.unique_name, *array, str(script)], env={"PBS_DPREFIX": None})


@hookimpl(wrapper=True)
def name_array_elements(first: int, last: int) -> Generator[None, str, str | None]:
    name = yield
    return name if first == last else None  # An id cannot hold a range.


@hookimpl
def job_variables(job: JobSpec) -> Variables:
    return replace(pbs.job_variables(job), array_index="${PBS_ARRAYID:-}", cores="${PBS_NUM_PPN:-}")


@hookimpl
def query_status(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    # There is no JSON, and -x means XML. Ended jobs show as C, if the site keeps them.
    return qstat.read(qstat.from_text((yield Command(["qstat", "-f", "-t", *job_ids]))))
