"""OAR's hooks, in the order of a job's life."""

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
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
    SubmitError,
    Syntax,
    Variables,
    hookimpl,
    quote,
)
from jobqueue_oar import oarstat

_RESOURCES, _PROPERTY = r"#OAR (?:-l|--resource)[=\s]*", r"#OAR (?:-p|--property)[=\s]*"
_SETTINGS = {
    "name": Syntax.flag("-n", "--name"),
    "array": Syntax.flag("--array", "--array-param-file"),
    "queue": Syntax.flag("-q", "--queue"),
    "project": Syntax.flag("--project"),
    "resources": _RESOURCES + r"(?![=\s]|[\"']?walltime)(\S+)",
    "walltime": r"\bwalltime=([\d:]+)",
    "directory": Syntax.flag("-d", "--directory"),
    "output": Syntax.flag("-O", "--stdout"),
    "error": Syntax.flag("-E", "--stderr"),
}

_FAILURES = {
    Failure.OUTAGE: r"(?i)(cannot|could not) connect to|DB connection error|Unable to notify",
    Failure.LIMIT: r"(?i)too many|(number of|array) .*(exceed|limit)|cannot have more than",
    # OAR 3 tells of its progress on stderr too.
    Failure.GONE: r"already killed|Job does not exist|^Deleting the job = \d+ \.\.\.$|near future|"
    r"no job for this SQL",
}


@dataclass(frozen=True)
class Options:
    """The options of OAR."""

    walltime: str = "30m"
    resource_spec: Annotated[str | None, "Value of `-l`, in place of `/nodes=1/core=...`."] = None
    memory_per_core_property_name: Annotated[
        str | None, "The site's property for MiB per core, such as `memcore`, or `not_applicable`."
    ] = None
    constraint: Annotated[str | None, "SQL that the nodes' properties must meet: `-p`."] = None
    exclusive: Annotated[bool, "Ask for whole nodes."] = False


@hookimpl
def detect() -> Dialogue[bool]:
    result = yield Command(["oarstat", "-V"])
    return "OAR version" in result.stdout


@hookimpl
def declare_options() -> type:
    return Options


@hookimpl
def build_launcher() -> str:
    on_each = 'for host in $(sort -u "$OAR_NODEFILE"); do oarsh "$host" "$@" & done; wait'
    return f"sh -c {shlex.quote(on_each)} sh"


@hookimpl
def directive_syntax() -> Syntax:
    return Syntax(prefix="#OAR", settings=_SETTINGS, bare_walltimes=("H", "H:M"))


@hookimpl
def adjust_job(job: JobSpec) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,80}", job.name):
        raise ConfigError(f"job_name={job.name!r}: OAR takes up to 80 letters, digits and _ . -")
    for option in ("queue", "project", "account"):
        quote(getattr(job, option) or "", option, refuse="'")  # It breaks OAR's own SQL.
    if job.options.exclusive and (job.gpus or job.options.resource_spec):
        raise ConfigError(
            "On OAR, exclusive=True takes the place of gpus= and resource_spec=. "
            "Choose the nodes with constraint=."
        )
    if job.memory and not job.options.memory_per_core_property_name:
        warnings.warn(
            "OAR is not told of memory, so the workers may use more than the node has. Set "
            "memory_per_core_property_name= to your site's (see oarnodes), or to 'not_applicable'.",
            stacklevel=1,
        )


@hookimpl
def build_header(job: JobSpec) -> list[str]:
    units = f"gpu={job.gpus}" if job.gpus else f"core={job.cores}"  # A GPU brings its cores.
    part = "" if job.options.exclusive else f"/{units}"
    spec = job.options.resource_spec or f"/nodes={job.nodes}{part}"
    project = job.billed_to
    log = f"{job.log_stem}-{'%jobid%' if job.array_size > 1 else 1}.out"
    if not re.fullmatch(r"[\w ./-]+", job.log_stem, re.A):
        log = "/dev/null"  # OAR would refuse it. The script writes its own log regardless.
    lines = [
        f"--name {job.unique_name}",  # OAR 3 has no -n.
        job.queue and f"-q {shlex.quote(job.queue)}",
        project and f"--project {shlex.quote(project)}",
        f"-l {spec}",
        job.walltime and "walltime=" not in spec and f"-l walltime={job.walltime_clock}",
        f"-d {shlex.quote(str(job.working_directory))}",  # Else it trusts a stale $PWD.
        f"-O {shlex.quote(log)}",
        f"-E {shlex.quote(log)}",
    ]
    return [f"#OAR {line}" for line in lines if line]


@hookimpl
def edit_header(job: JobSpec, lines: list[str]) -> list[str]:
    """Several -l are alternatives, so each needs the walltime. Of several -p, the last counts."""
    requests, properties = _values(lines, _RESOURCES), _values(lines, _PROPERTY)[-1:]
    walltimes = [request for request in requests if request.startswith("walltime")][-1:]
    shapes = [request for request in requests if not request.startswith("walltime")]
    requests = [s if "walltime=" in s else ",".join([s, *walltimes]) for s in shapes] or walltimes
    if ours := _conditions(job, " ".join([*requests, *properties])):
        properties = [" AND ".join([*(f"({own})" for own in properties), *ours])]
    rest = [line for line in lines if not re.match(f"{_RESOURCES}|{_PROPERTY}", line)]
    return [*rest, *(f"#OAR -l {r}" for r in requests), *(f"#OAR -p {p}" for p in properties)]


@hookimpl
def submit_command(job: JobSpec, script: Path, header: Sequence[str]) -> Command:
    # In a script, a directive cannot be quoted. On the command line it need not be.
    flags: list[str] = []
    for line in header:
        try:
            verbatim = re.fullmatch(r"#OAR (-[lp]) (.*)", line)
            flags += verbatim.groups() if verbatim else shlex.split(line)[1:]
        except ValueError as problem:
            raise ConfigError(f"Cannot read the directive {line!r}: {problem}.") from None
    array = ["--array", str(job.array_size)] if job.array_size > 1 else []
    return Command(["oarsub", *flags, "--name", job.unique_name, *array, shlex.quote(str(script))])


@hookimpl
def parse_job_id(result: Result) -> list[str]:
    ids = re.findall(r"(?m)^OAR_JOB_ID=([1-9][0-9]*)$", result.stdout)
    if result.returncode != 0:
        # With the server down it says "Job is killed", but the job stays and runs later.
        raise SubmitError(result.message, ids)
    return ids


@hookimpl
def classify_failure(result: Result) -> Failure | None:
    return result.classify(_FAILURES)


@hookimpl
def find_submission(job: JobSpec) -> Dialogue[list[str]]:
    return (yield from oarstat.find(job.tag))


@hookimpl
def job_variables() -> Variables:
    hosts = '"${OAR_NODEFILE:-/dev/null}"'  # A line for each core.
    # The same, with each core's properties. A site with GPUs numbers them in gpudevice.
    cores = '"${OAR_RESOURCE_PROPERTIES_FILE:-/dev/null}"'
    here = "network_address = '$(uname -n | cut -d. -f1)[.']"
    device = r"s/.*gpudevice = '\([0-9][0-9]*\)'.*/\1/p"
    return Variables(
        job_id="${OAR_JOB_ID:-}",
        nodes=f"$(sort -u {hosts} | awk 'END {{ print NR }}')",
        array_index="${OAR_ARRAY_INDEX:-}",
        cores=f"$(awk 'NR == 1 {{ h = $0 }} $0 == h {{ n++ }} END {{ print n }}' {hosts})",
        gpu_ids=f'$(sed -n "/{here}/{device}" {cores} | sort -nu | paste -sd, -)',
    )


@hookimpl
def query_status(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    return (yield from oarstat.statuses(job_ids))


@hookimpl
def cancel(job_ids: Sequence[str]) -> Command:
    ours = f"{oarstat.one_of(job_ids)} OR ({oarstat.resubmissions_of(job_ids)})"
    return Command(["oardel", "--sql", f"{oarstat.LIVE} AND ({ours})"])


def _conditions(job: JobSpec, request: str) -> list[str]:
    """What we ask of a node, in SQL. A node that the user's ``request`` names is not excluded."""
    conditions = [f"({job.options.constraint})"] if job.options.constraint else []
    name = job.options.memory_per_core_property_name
    if job.memory_mib and name and name != "not_applicable":
        conditions.append(f"{name}>={-(-job.memory_mib // job.cores)}")
    named = re.findall(r"[\w-]+", f"{request} {job.options.constraint or ''}")
    nodes = [
        f"'{node}'"
        for node in job.excluded_nodes
        if re.fullmatch(r"[\w.-]+", node, re.A) and node.partition(".")[0] not in named
    ]
    if nodes:
        conditions.append(f"network_address NOT IN ({', '.join(nodes)})")
    return conditions


def _values(lines: Sequence[str], flag: str) -> list[str]:
    """The rest of each such line, without any quotes around the whole of it."""
    values = (match[1].strip() for line in lines if (match := re.fullmatch(f"{flag}(.*)", line)))
    return [re.sub(r"""^"([^"]*)"$|^'([^']*)'$""", r"\1\2", value) for value in values]
