"""Grid Engine's hooks, in the order of a job's life."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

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
    quote,
)
from jobqueue_sge import qacct, qstat, site

_HOSTS = r"(?:^|[\s,\"'])(?:h|hostname)=(\S+)"

# Flags are words here, so "-P" is no start of "-PE", and a space always follows.
_SETTINGS = {
    "name": r"\s-N\s+(\S+)",
    "array": r"\s-t\s+(\S+)",
    "queue": r"\s-q\s+(\S+)",
    "project": r"\s-P\s+(\S+)",
    "account": r"\s-A\s+(\S+)",
    "cores": r"\s-pe\s+\S+\s+(\S+)",
    # One setting for each, since a request for one kind of memory does not replace another.
    **{name: rf"(?:\b|-l){name}=([\w.]+)" for name in site.AMOUNTS},
    "reservation": r"\s-ar\s+(\S+)",
    "walltime": r"\bh_rt=([^\s,]+)",
    "hosts": _HOSTS,
    "whole host": site.EXCLUSIVE,
    "shell": r"\s-S\s+(\S+)",
    "directory": r"\s-c?wd\b",
    "join": r"\s-j\s+(\S+)",
    "output": r"\s-o\s+(\S+)",
    "error": r"\s-e\s+(\S+)",
}

_FAILURES = {
    Failure.OUTAGE: r"commlib error|unable to (send message to|contact) qmaster|"
    r"(sending|receiving) gdi|request limit .* exceeded",
    Failure.LIMIT: r"with more than \d+ tasks|jobs are allowed per|max_u?_?jobs",
    Failure.REFUSED: r"Unable to run job",
    # qdel reports on stdout, the jobs that it did delete among the rest.
    Failure.GONE: r"do(es)? not exist|comprises no tasks|has deleted|(for|in) deletion",
}


@hookimpl
def detect() -> Dialogue[bool]:
    result = yield Command(["qstat", "-help"])
    return bool(re.match(r"\s*([SUA]?GE|OGS/GE|OCS|GCS) \d", result.stdout))


@hookimpl
def declare_options() -> type:
    return site.Options


@hookimpl
def inspect_site(job: JobSpec) -> Dialogue[dict[str, object]]:
    return (yield from site.inspect(job))


@hookimpl
def directive_syntax() -> Syntax:
    return Syntax(prefix="#$", settings=_SETTINGS, bare_walltimes=("S",))


@hookimpl
def adjust_job(job: JobSpec) -> JobSpec:
    if job.nodes > 1:
        raise ConfigError(f"nodes={job.nodes} is not supported on Grid Engine.")
    if job.cores > 1 and not (job.options.parallel_environment or "cores" in job.user_settings):
        own = ",".join(f"{name}={amount}" for name, amount in site.own_requests(job).items())
        advice = f" What the site counts for each slot is then multiplied, so check {own}."
        _warn_unheard(f"cores={job.cores}", "parallel_environment", "qconf -spl", own and advice)
    if job.memory and not (job.options.memory_resource or site.own_memory(job)):
        _warn_unheard("memory", "memory_resource", "qconf -sc")
    if memory := site.memory_directive(job):  # So that the job holds its workers to that.
        job = replace(job, user_settings={**job.user_settings, "memory": memory})
    return job


@hookimpl
def build_header(job: JobSpec) -> list[str]:
    if not re.fullmatch(r"[A-Za-z_][\w.%+=-]*", job.name, re.A):
        raise ConfigError(
            f"job_name={job.name!r}: Grid Engine takes a letter, then letters, digits and _.%+=-"
        )
    spec = job.options.resource_spec or ""
    unlimited = job.user_settings.get("walltime") == "unlimited"
    walltime = "INFINITY" if unlimited else job.walltime_clock
    log = f"{job.log_stem}-{'$TASK_ID' if job.array_size > 1 else 1}.log"
    lines = [
        f"-N {job.unique_name}",
        job.queue and f"-q {_quote(job.queue, 'queue')}",
        job.project and f"-P {_quote(job.project, 'project')}",
        job.account and f"-A {_quote(job.account, 'account')}",
        *_cores_and_memory(job),
        job.gpus and f"-l {_quote(job.options.gpu_resource, 'gpu_resource')}={job.gpus}",
        _exclusion(job),
        job.options.exclusive and "-l exclusive=true",
        job.options.reservation and f"-ar {_quote(job.options.reservation, 'reservation')}",
        *(f"-l {part}" for part in _parts_of_spec(job)),
        walltime and "h_rt=" not in spec and f"-l h_rt={walltime}",
        f"-S {_quote(job.shell, 'shebang')}",  # By default the #! line is ignored.
        "-cwd",
        "-j y",
        # Nothing can be escaped. The script writes its own log regardless.
        "-o /dev/null" if re.search(r"""[#"',:$]""", job.log_stem) else f"-o {_quote(log, 'log')}",
    ]
    return [f"#$ {line}" for line in lines if line]


@hookimpl
def submit_command(job: JobSpec, script: Path) -> Command:
    array = ["-t", f"1-{job.array_size}"] if job.array_size > 1 else []
    # Inside a job, -V would hand these down to one that has no parallel environment or GPUs.
    env = dict.fromkeys(("PE", "PE_HOSTFILE", "SGE_HGR_*", "SGE_GPU"))
    return Command(["qsub", "-N", job.unique_name, *array], stdin=script, env=env)


@hookimpl
def parse_job_id(result: Result) -> str:
    tasks = r"(?:\.\d+-\d+:\d+)?"
    terse = (
        [rf"(\d+){tasks}"] if result.returncode == 0 else []
    )  # A site's defaults may add -terse.
    return result.job_id(rf"Your job(?:-array)? (\d+){tasks} \(.*\) has been submitted\.?", *terse)


@hookimpl
def classify_failure(result: Result) -> Failure | None:
    return result.classify(_FAILURES)


@hookimpl
def find_submission(job: JobSpec) -> Dialogue[list[str]]:
    rows = yield from qstat.rows()
    return list(dict.fromkeys(row.number for row in rows if row.name.endswith(f"-{job.tag}")))


@hookimpl
def list_nodes(job: JobSpec) -> Dialogue[list[str]]:
    queue = job.user_settings.get("queue") or job.queue
    result = yield Command(["qselect", *(["-q", queue] if queue else [])])
    return re.findall(r"(?m)^\S+@(\S+)$", result.checked().stdout)


@hookimpl
def name_array_elements(job_id: str, first: int, last: int) -> str:
    return f"{job_id}.{first}" if first == last else f"{job_id}.{first}-{last}"


@hookimpl
def job_variables(job: JobSpec) -> Variables:
    memory = ""
    if each := site.bytes_in(site.own_memory(job) or ""):
        memory = f"$(({each} * ${{NSLOTS:-1}}))" if job.options.memory_per == "slot" else str(each)
    cores = "${NSLOTS:-}"
    in_spec = re.search(site.EXCLUSIVE, job.options.resource_spec or "")
    if job.options.exclusive or in_spec or "whole host" in job.user_settings:
        cores = "$(n=$(getconf _NPROCESSORS_ONLN); echo $((n > ${NSLOTS:-0} ? n : ${NSLOTS:-0})))"
    return Variables(
        job_id="${JOB_ID:-}",
        array_index="${SGE_TASK_ID:-}",
        cores=cores,
        gpu_ids=_granted_gpus(job),
        memory=memory,
    )


@hookimpl
def query_status(job: JobSpec, job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    return (yield from qstat.statuses(job, job_ids))


@hookimpl
def query_history(job: JobSpec, job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    return (yield from qacct.endings(job, job_ids))


@hookimpl
def cancel(job_ids: Sequence[str]) -> Command:
    return Command(["qdel", *job_ids])


def _cores_and_memory(job: JobSpec) -> list[str]:
    options: site.Options = job.options
    lines, slots = [], 1
    if own := site.own_slots(job):
        slots = own
    elif job.cores > 1 and options.parallel_environment:
        slots = job.cores
        lines.append(f"-pe {_quote(options.parallel_environment, 'parallel_environment')} {slots}")
    if job.memory_mib and options.memory_resource and not site.own_memory(job):
        each = -(-job.memory_mib // (slots if options.memory_per == "slot" else 1))
        names = options.memory_resource.split(",")
        lines += [f"-l {_quote(name, 'memory_resource')}={each}M" for name in names]
    return lines


def _granted_gpus(job: JobSpec) -> str:
    """The ids from a resource map, or from the prolog by which older sites hand out GPUs."""
    resources = dict.fromkeys((job.options.gpu_resource, *site.GPU_NAMES))
    names = [*(f"SGE_HGR_{r}" for r in resources if re.fullmatch(r"\w+", r, re.A)), "SGE_GPU"]
    first = "".join(f"${{{name}:-" for name in names) + "}" * len(names)
    # For a resource that is only a counter, the variable holds an amount such as 2.000000.
    return f"""$(echo "{first}" | sed '/[.]/d')"""


def _parts_of_spec(job: JobSpec) -> list[str]:
    """A line is replaced whole, so where a directive replaces one request, each gets its own."""
    spec = job.options.resource_spec
    if not spec:
        return []
    clashes = (re.search(_SETTINGS[name], spec) for name in _SETTINGS.keys() & job.user_settings)
    return spec.split(",") if any(clashes) else [spec]


def _exclusion(job: JobSpec) -> str | None:
    """The request that keeps the job off the excluded nodes, save those in the user's queue."""
    # A job has one request for hosts, so ours would replace the user's.
    if "hosts" in job.user_settings or re.search(_HOSTS, job.options.resource_spec or ""):
        return None
    # The user may write "all.q@node1" for a host that qstat calls "node1.example.org".
    wanted = re.findall(r"@([\w-]+)", job.user_settings.get("queue") or job.queue or "")
    nodes = [
        node
        for node in job.excluded_nodes
        if re.fullmatch(r"[\w.-]+", node, re.A) and node.partition(".")[0] not in wanted
    ]
    return f"-l h=!({'|'.join(nodes)})" if nodes else None


def _warn_unheard(what: str, option: str, listing: str, advice: str = "") -> None:
    warnings.warn(
        f"Grid Engine is not told of {what}, so the workers may use more than the job has. "
        f"Set {option}= to your site's name for it; `{listing}` lists them.{advice}",
        stacklevel=1,
    )


def _quote(value: str, option: str) -> str:
    return quote(value, option, refuse="#\"'")
