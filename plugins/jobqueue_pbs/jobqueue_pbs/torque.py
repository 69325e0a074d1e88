"""Where Torque differs from PBS. It follows Torque's source, and what 6.1.3 printed."""

from __future__ import annotations

import re
import warnings
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated

from jobqueue_core import (
    Command,
    ConfigError,
    Dialogue,
    Interruption,
    JobSpec,
    JobState,
    Status,
    Syntax,
    Variables,
    hookimpl,
)
from jobqueue_pbs import grants, header, nodes, qstat, times
from jobqueue_pbs import plugin as pbs

# On PBS, the same numbers mean other things.
LIMITS = {
    "-10": Status(JobState.FAILED, "exceeded its memory limit"),
    "-11": Status(JobState.TIMEOUT, "exceeded its walltime"),
    "-12": Status(JobState.FAILED, "exceeded its CPU time"),
}
_NODE_RESTARTED = "-4"  # An exit status.
DELETED = "271"  # The exit status after a qdel, whatever the script did with its SIGTERM.

# Torque 6.1 creates only this many waiting elements of an array at a time. The rest can be
# neither seen nor cancelled, and start later all the same. So no array may be larger.
_IDLE_SLOT_LIMIT = 300

_SECONDS_TO_BUILD = 10  # The longest that a cancel waits for an array. It takes under one.

_SETTINGS = header.SETTINGS | {
    # Torque's other ways to ask for cores, which would add to our nodes= or clash with it.
    "select": header.resource("select|nodes|procs|size|mppwidth"),
    "tasks": Syntax.flag("-L"),
    "process_memory": header.resource("pmem"),
    "qos": header.resource("qos"),
    "reservation": header.resource("advres"),
    "node_access": r"\s-n(?:\s|$)|(?i:naccesspolicy[=:]single(?:job|task))",
}


@dataclass(frozen=True)
class Options:
    """What Torque adds to the options of PBS. Moab takes them too."""

    qos: Annotated[str | None, "Quality of service, which Maui or Moab gives."] = None
    max_array_size: int = _IDLE_SLOT_LIMIT


@hookimpl
def extends() -> str:
    return "pbs"


@hookimpl
def detect() -> Dialogue[bool]:
    result = yield Command(["qstat", "--version"])
    return bool(re.match(r"(?i)version: \d", result.stdout + result.stderr))


@hookimpl
def declare_options() -> type:
    return Options


@hookimpl
def inspect_site(job: JobSpec) -> Dialogue[dict[str, object]]:
    server = (yield Command(["qstat", "-B", "-f"])).stdout
    # Such a server gives every job whole nodes, and only -n makes qstat show that.
    found: dict[str, object] = {"exclusive": "job_exclusive_on_use = True" in server or None}
    if not re.search(r"pbs_version = (6\.[1-9]|[7-9])", server):
        return found
    setting = re.search(r"idle_slot_limit = (-?[0-9]{1,9})", server)
    limit = int(setting[1]) if setting else _IDLE_SLOT_LIMIT
    if limit < 1:
        return found  # There is none.
    asked = job.options.max_array_size
    if asked > limit and asked != _IDLE_SLOT_LIMIT:
        message = (
            f"max_array_size={asked}, but this server can show and cancel only {limit} waiting "
            f"jobs of an array. Set max_array_size={limit}."
        )
        warnings.warn(message, stacklevel=1)
    return found | {"max_array_size": min(limit, _IDLE_SLOT_LIMIT)}


@hookimpl
def build_launcher() -> str:
    return "pbsdsh -u"


@hookimpl
def directive_syntax() -> Syntax:
    return replace(pbs.directive_syntax(), settings=_SETTINGS)


@hookimpl
def build_header(job: JobSpec) -> list[str]:
    if job.options.pbs_project:
        raise ConfigError("pbs_project gives -P, which on Torque names a user. Use account=.")
    requests = _requests(job)
    for option, name in (("qos", "qos"), ("reservation", "advres")):
        if value := getattr(job.options, option):
            word = header.word(value, option, r"[\w.-]+", "name.1")
            requests.append(f"{name}={word}")
    lines = header.directives(job, requests, "array", job.queue)  # Torque appends the index.
    return [*lines, "#PBS -n"] if job.options.exclusive else lines


@hookimpl
def submit_command(job: JobSpec, script: Path) -> Command:
    array = ["-t", f"1-{job.array_size}"] if job.array_size > 1 else []
    return Command(["qsub", "-N", job.unique_name, *array, str(script)], env={"PBS_DPREFIX": None})


@hookimpl
def find_submission(job: JobSpec) -> Dialogue[list[str]]:
    # qselect sees only an array's elements, whose names have the index appended.
    result = (yield _qstat()).checked()
    jobs = qstat.from_text(result) if result.stdout.strip() else {}
    return [
        job_id
        for job_id, facts in jobs.items()
        if facts.get("Job_Name", "").endswith(f"-{job.tag}") and facts.get("job_state") != "C"
    ]


@hookimpl(wrapper=True)
def name_array_elements(first: int, last: int) -> Generator[None, str, str | None]:
    name = yield
    return name if first == last else None  # An id cannot hold a range.


@hookimpl
def job_variables(job: JobSpec) -> Variables:
    return replace(
        pbs.job_variables(job),
        array_index="${PBS_ARRAYID:-}",
        cores=nodes.ALL_CORES_ON_TORQUE if is_exclusive(job) else nodes.CORES_ON_TORQUE,
        gpu_ids=nodes.GPUS_ON_TORQUE if header.asks_for_gpus(job) else "",
    )


@hookimpl
def query_status(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    # There is no JSON, and -x means XML. Ended jobs show as C, if the site keeps them.
    jobs = qstat.as_asked(qstat.from_text((yield _qstat("-t", *job_ids))), job_ids)
    # An array's status stands for the elements that do not exist yet.
    found = dict.fromkeys(_being_built(jobs), Status(JobState.PENDING))
    statuses = qstat.read(jobs)
    granted = yield from grants.on_torque(qstat.that_started(jobs, statuses))
    for job_id, status in statuses.items():
        facts = jobs[job_id]
        found[job_id] = replace(
            _corrected(status, facts),
            node=status.node,
            deadline=_deadline(facts),
            interruption=_interruption(facts),
        )
        if job_id in granted:
            found[job_id] = replace(
                found[job_id],
                started_at=times.moment(facts.get("start_time")),
                ended_at=times.moment(facts.get("comp_time")) if status.state.ended else None,
                cores=granted[job_id].cores,
                gpus=granted[job_id].gpus,
            )
    return found


@hookimpl
def cancel(job_ids: Sequence[str]) -> Dialogue[Command]:
    # qdel calls an element unknown that is not built yet, and it then starts all the same.
    arrays = sorted({_array_of(job_id) for job_id in job_ids} - set(job_ids))
    waits = _SECONDS_TO_BUILD if arrays else 0
    for _ in range(waits):
        result = yield _qstat("-t", *arrays)
        if not re.search(r"Hold_Types = \w*a", result.stdout):
            break
        yield Command(["sleep", "1"])
    return Command(["qdel", *job_ids])  # Unlike PBS, it is safe with a list.


def is_exclusive(job: JobSpec) -> bool:
    in_spec = header.spec_value(job, "naccesspolicy").lower() in ("singlejob", "singletask")
    return job.options.exclusive or in_spec or "node_access" in job.user_settings


def deleted(used: timedelta | None, limit: timedelta | None) -> Status:
    """Maui and Moab enforce the walltime with a qdel of their own."""
    return LIMITS["-11"] if used and limit and used >= limit else Status(JobState.CANCELLED)


def _requests(job: JobSpec) -> list[str]:
    """The values of ``-l`` that ask for cores, memory and GPUs."""
    own = job.user_settings
    if job.options.resource_spec or own.keys() & {"select", "cores", "tasks"}:
        header.refuse_constraint(job)
    if job.options.resource_spec:
        return [header.remaining_spec(job, _SETTINGS)]
    if "tasks" in own:
        return []  # -L has its own words for all three, and is refused beside ours.
    request = f"nodes={job.nodes}:ppn={job.cores}"
    if job.gpus and "gpus" not in own:
        request += f":gpus={job.gpus}"
    if constraint := job.options.constraint:
        request += ":" + header.word(constraint, "constraint", r"[\w.-]+(:[\w.-]+)*", "fast:bigmem")
    if not job.memory_mib or "process_memory" in own:
        return [request]
    return [request, f"mem={job.memory_mib * job.nodes}mb"]  # It is for the whole job.


def _array_of(job_id: str) -> str:
    """An element's array. Any other job stands for itself."""
    return re.sub(r"\[\d+\]", "[]", job_id)


def _being_built(jobs: Mapping[str, grants.Attributes]) -> set[str]:
    """The arrays whose elements Torque is still creating, and holds until it has them all."""
    return {_array_of(i) for i, facts in jobs.items() if "a" in facts.get("Hold_Types", "")}


def _qstat(*arguments: str) -> Command:
    # These variables hide ended jobs, and those in routing queues.
    return Command(["qstat", "-f", *arguments], env={"PBS_QSTAT_*": None, **times.IN_UTC})


def _corrected(status: Status, facts: grants.Attributes) -> Status:
    # A person's hold is u, o or s. Torque's own are for building (a) or throttling (l) an array.
    holds = facts.get("Hold_Types", "u")
    if status.state is JobState.HELD and set(holds) <= set("aln"):
        reason = "The array has as many running jobs as its slot limit allows."
        return Status(JobState.PENDING, reason if "l" in holds else "")
    if not status.state.ended:
        return status
    code = facts.get("exit_status")
    if code is None:  # It never ran, unless the server has lost track of it.
        return status if "start_time" in facts else Status(JobState.CANCELLED)
    if code == DELETED:
        used = times.duration(facts.get("resources_used.walltime"))
        limit = times.duration(facts.get("Resource_List.walltime"))
        return deleted(used, limit)
    if code.startswith("-"):  # Torque itself ended it, and left the comment of its start.
        return LIMITS.get(code, Status(JobState.FAILED, f"status {code}"))
    return status


def _deadline(facts: grants.Attributes) -> datetime | None:
    start = times.moment(facts.get("start_time"))
    limit = times.duration(facts.get("Resource_List.walltime"))
    # Only a job in state R has this. It goes by the clock, whether or not the job was suspended.
    remaining = times.duration(facts.get("Walltime.Remaining"))
    if not (start and limit and remaining):
        return None
    used = times.duration(facts.get("resources_used.walltime"))
    return times.deadline(start, limit, elapsed=limit - remaining, used=used)


def _interruption(facts: grants.Attributes) -> Interruption | None:
    # Pre-emption is up to Maui or Moab, and looks like anybody's qdel or qrerun.
    if facts.get("job_state") == "S":
        return Interruption.SUSPENDED
    if facts.get("job_state") == "C" and facts.get("exit_status") == _NODE_RESTARTED:
        return Interruption.NODE_FAILED
    return None
