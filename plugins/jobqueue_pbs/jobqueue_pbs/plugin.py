"""The hooks of PBS Professional and OpenPBS, in the order of a job's life."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from jobqueue_core import (
    Command,
    ConfigError,
    Dialogue,
    Failure,
    JobSpec,
    Result,
    Status,
    Syntax,
    Variables,
    hookimpl,
)
from jobqueue_pbs import header, nodes, qstat

# Torque's wordings are among these.
_FAILURES = {
    Failure.OUTAGE: qstat.OUTAGE,
    Failure.LIMIT: r"would exceed .*limit|Maximum number of jobs|Array job exceeds|"
    r"array size too large",
    Failure.GONE: r"Unknown Job Id|Job has finished|finished array subjob|invalid for state of job|"
    r"nonexistent job id",
}


@dataclass(frozen=True)
class Options:
    """The options of PBS, which Torque and Moab take too."""

    walltime: str = "30m"
    resource_spec: Annotated[
        str | None, "Value of `-l`, in place of the generated `select=1:ncpus=...:mem=...`."
    ] = None
    pbs_project: Annotated[str | None, "Value of `-P`. `account` and `project` give `-A`."] = None
    constraint: Annotated[
        str | None, "What the nodes must be: `model=rome` on PBS, a property on Torque and Moab."
    ] = None
    exclusive: Annotated[bool, "Share the nodes with no other job."] = False
    reservation: Annotated[str | None, "The advance reservation to run in."] = None
    # The core's own, which are declared so that the hooks can read them.
    in_allocation: bool = False
    job_directives_skip: list[str] = field(default_factory=list)


@hookimpl
def detect() -> Dialogue[bool]:
    result = yield Command(["qstat", "--version"])
    return "pbs_version" in result.stdout + result.stderr


@hookimpl
def declare_options() -> type:
    return Options


@hookimpl
def inspect_site(job: JobSpec) -> Dialogue[dict[str, object]]:
    # Workers share what resource_spec asks for, unless the user says what they may have.
    found: dict[str, object] = {"cores": _cores_in_spec(job), "memory": _memory_in_spec(job)}
    if not (job.account or job.project):
        # Some sites have their users name the account in this variable.
        answer = yield Command(["printenv", "PBS_ACCOUNT"])
        if answer.returncode == 0 and answer.stdout.strip():
            found["account"] = answer.stdout.strip().splitlines()[-1]
    return found


@hookimpl
def build_launcher() -> str:
    return nodes.ONCE_ON_EACH_HOST


@hookimpl
def directive_syntax() -> Syntax:
    return Syntax(prefix="#PBS", settings=header.SETTINGS, bare_walltimes=("S", "M:S"))


@hookimpl
def adjust_job(job: JobSpec) -> JobSpec:
    in_spec = _memory_in_spec(job)
    if in_spec and in_spec < (job.memory or 0):
        warnings.warn("resource_spec asks for less than the memory in use.", stacklevel=1)
    return job.with_project_as_account()


@hookimpl
def build_header(job: JobSpec) -> list[str]:
    queue = job.queue
    if reservation := job.options.reservation:
        # A reservation is a queue, whose name is its id without the server.
        queue = header.word(reservation, "reservation", r"\w[\w.-]*", "R123").partition(".")[0]
    requests = _requests(job)
    return header.directives(job, [*requests, _place(job, requests)], "^array_index^", queue)


@hookimpl
def submit_command(job: JobSpec, script: Path) -> Command:
    # An array must be rerunnable, and some sites make -r n the default.
    array = ["-r", "y", "-J", f"1-{job.array_size}"] if job.array_size > 1 else []
    # -f: no background qsub, which could still submit after we have stopped waiting.
    argv = ["qsub", "-f", "-N", job.unique_name, *array, str(script)]
    return Command(argv, env={"PBS_DPREFIX": None})  # It would turn the directives off.


@hookimpl
def parse_job_id(result: Result) -> str:
    return result.job_id(r"(\d+(?:\[\])?\.[\w.@-]*[A-Za-z][\w.@-]*)", r"(\d+\[\])")


@hookimpl
def classify_failure(result: Result) -> Failure | None:
    return result.classify(_FAILURES)


@hookimpl
def find_submission(job: JobSpec) -> Dialogue[list[str]]:
    result = yield Command(["qselect", "-N", job.unique_name])
    ids = result.checked().stdout.split()
    if not all(re.fullmatch(r"\d+(\[\])?(\.[\w.@-]+)?", job_id, re.A) for job_id in ids):
        raise result.unexpected()
    return ids


@hookimpl
def name_array_elements(job_id: str, first: int, last: int) -> str:
    return job_id.replace("[]", f"[{first}]" if first == last else f"[{first}-{last}]")


@hookimpl
def job_variables(job: JobSpec) -> Variables:
    own = job.user_settings
    memory = header.memory_per_node(job, own.get("memory", ""), own.get("chunks", ""))
    return Variables(
        job_id="$(echo ${PBS_JOBID:-} | sed 's/[^0-9].*//')",
        nodes=nodes.COUNT,
        # The user's own -r n rules out arrays.
        array_index="" if own.get("rerun") == "n" else "${PBS_ARRAY_INDEX:-}",
        cores=_granted_cores(job),
        gpu_ids="${CUDA_VISIBLE_DEVICES:-}" if header.asks_for_gpus(job) else "",
        # Only a cluster inside a job asks the server: a thousand jobs that start should not.
        memory=nodes.MEMORY_OF_EACH if job.options.in_allocation else str(memory or ""),
    )


@hookimpl
def query_status(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    return (yield from qstat.statuses(job_ids))


@hookimpl
def cancel(job_ids: Sequence[str]) -> list[Command]:
    # A list in which some jobs have ended can bring the server down.
    return [Command(["qdel", job_id]) for job_id in job_ids]


def _requests(job: JobSpec) -> list[str]:
    """The values of ``-l`` that ask for cores, memory and GPUs."""
    own = job.user_settings
    if job.options.resource_spec or "select" in own:
        header.refuse_constraint(job)
        return [header.remaining_spec(job, header.SETTINGS)]
    select = ":".join([f"select={job.nodes}", *_amounts(job, 1)])
    if header.is_skipped(job, select):
        header.refuse_constraint(job)
        return []  # Nor may it come back in another form.
    # The user's amounts are for the whole job, which PBS refuses beside a select. Only a site
    # that counts GPUs for the whole job takes those beside one, and place needs it.
    has_place = "place" in own or job.options.exclusive
    if "cores" in own or "memory" in own or ("gpus" in own and not has_place):
        return _amounts(job, job.nodes)
    return [select]


def _amounts(job: JobSpec, node_count: int) -> list[str]:
    amounts = [f"ncpus={job.cores * node_count}"]
    if job.memory_mib:
        amounts.append(f"mem={job.memory_mib * node_count}mb")
    if job.gpus and "gpus" not in job.user_settings:
        amounts.append(f"ngpus={job.gpus * node_count}")
    if constraint := job.options.constraint:
        shape = r"[\w-]+=[\w.-]+(:[\w-]+=[\w.-]+)*"
        amounts += header.word(constraint, "constraint", shape, "model=rome:bigmem=True").split(":")
    return amounts


def _place(job: JobSpec, requests: list[str]) -> str:
    """The ``place`` that gives each node's chunk its own host, and keeps other jobs off it."""
    own = job.user_settings.get("place") or header.spec_value(job, "place")
    if own:
        if job.options.exclusive and "excl" not in own:
            raise ConfigError(
                "exclusive=True cannot be added to your own place. Write ':excl' there."
            )
        return ""
    # The value of select, whoever wrote it. With other ways to ask, PBS refuses any place.
    in_requests = re.search(r"\bselect=([^,]+)", ",".join(requests))
    select = in_requests[1] if in_requests else job.user_settings.get("chunks", "")
    if job.options.exclusive and not select:
        raise ConfigError("exclusive=True needs cores and memory to be asked for in a select.")
    # Only if there is a chunk for each node. More than that may be meant to share hosts.
    spreads = job.nodes > 1 and re.fullmatch(rf"{job.nodes}(:[^+]*)?", select)
    words = []
    if spreads:
        words.append("scatter")
    if job.options.exclusive:
        words.append("excl")
    return f"place={':'.join(words)}" if words else ""


def _granted_cores(job: JobSpec) -> str:
    """The server is asked only where ``NCPUS`` may not be all that the job has on its node."""
    own = job.user_settings
    if job.options.exclusive or "excl" in (own.get("place") or header.spec_value(job, "place")):
        return nodes.ALL_CORES_ON_PBS
    select = own.get("chunks") or header.spec_value(job, "select") or "1"
    is_one_plain_chunk = not re.search(r"^(?!1\b)\d|\+|ompthreads|mpiprocs", select)
    if is_one_plain_chunk and not job.options.in_allocation:
        return "${NCPUS:-}"
    return nodes.CORES_OF_CHUNKS


def _cores_in_spec(job: JobSpec) -> int | None:
    """For each node. An ``ncpus`` outside ``select`` is for the whole job."""
    cores = header.spec_value(job, "ncpus|ppn", r"\d{1,9}")
    if not cores:
        return None
    return int(cores) if header.spec_value(job, "select|nodes") else max(1, int(cores) // job.nodes)


def _memory_in_spec(job: JobSpec) -> int | None:
    size = header.spec_value(job, "mem", r"\w+")
    return header.memory_per_node(job, size, header.spec_value(job, "select"))
