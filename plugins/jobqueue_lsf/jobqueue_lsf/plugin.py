"""LSF's hooks, in the order of a job's life. They serve LSF 10, and older LSF and its forks."""

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Sequence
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
from jobqueue_lsf import bjobs, hosts, requirements, resources, site

_NAME = r"\s-J(?!d\s)\s*(\S+)"  # -Jd is a description.

_SETTINGS = {
    "name": _NAME,
    "array": rf"{_NAME}\[",
    "queue": Syntax.flag("-q"),
    "project": Syntax.flag("-P"),
    # Sites that deal in whole nodes refuse -n and -R.
    "cores": r"\s-n(?:nodes)?\s*(\d\S*)",
    "span": r"\bspan\[|\s-nnodes\s|\s-R\s*\S*\{",
    "reservation": r"\brusage\[[^\]]*\bmem\b|\s-nnodes\s|\s-R\s*\S*\{",
    "reserved_memory": r"\brusage\[[^\]]*\bmem\s*=\s*(\d+(?:\.\d+)?[A-Za-z]*)",
    "timed_usage": r"\brusage\[[^\]]*\b(?:duration|decay)\b",
    "advance_reservation": Syntax.flag("-U"),
    "exclusive": r"\s-x(?:\s|$)|\s-nnodes\s",
    "whole_nodes": r"\s-nnodes\s",
    # An array's elements share %J, so they would overwrite each other's file, or share a folder.
    "path_by_id": r"\s-(?:oo|eo|cwd|outdir)\s+(?!\S*%I)\S*%J",
    "memory": Syntax.flag("-M"),
    "walltime": r"\s-W\s*(\d\S*)",
    "gpus": Syntax.flag("-gpu"),
    "output": r"\s-oo?\s+(\S+)",
    "error": r"\s-eo?\s+(\S+)",
    "hosts": r"\s-m\s+(\S+)",
    # No -R of ours can join these: whole nodes, a compound requirement, a host that is chosen
    # by name, or a requirement that holds double quotes, since ours holds single ones.
    "unmergeable": r"""\s-nnodes\s|\s-R\s*\S*\{|\bhname[\s\0]*=|\s-R\s*'[^']*\"""",
}

# Outages and limits end in "Job not submitted." just as refusals do.
_FAILURES = {
    Failure.LIMIT: r"threshold reached|array index too large|array size",
    Failure.OUTAGE: r"not responding|is down|Please wait|Connection refused|Timeout on connect|"
    r"Communication time ?out|Failed in an LSF library call|Cannot connect to LSF",
    Failure.GONE: r"already finished|No matching job found|is in progress",
}


@hookimpl
def detect() -> Dialogue[bool]:
    result = yield Command(["lsid"], env=site.NO_RETRIES)
    return bool(re.search(r"(?i)LSF|lava", result.stdout))


@hookimpl
def declare_options() -> type:
    return site.Options


@hookimpl
def inspect_site(job: JobSpec) -> Dialogue[dict[str, object]]:
    return (yield from site.inspect(job.options, asks_for_memory=job.memory is not None))


@hookimpl
def build_launcher() -> str:
    # Without -z, blaunch would start one task for each slot.
    return f'blaunch -z "$({hosts.NAMES} | xargs)"'


@hookimpl
def directive_syntax() -> Syntax:
    return Syntax(prefix="#BSUB", settings=_SETTINGS, bare_walltimes=("M", "H:M"))


@hookimpl
def adjust_job(job: JobSpec) -> None:
    mem = job.options.mem
    if mem and mem < (job.memory or 0):
        warnings.warn(f"mem asks for less than the memory in use: {mem} bytes.", stacklevel=1)


@hookimpl
def build_header(job: JobSpec) -> list[str]:
    options: site.Options = job.options
    memory = options.mem or job.memory
    # An array's name may have 255 characters, with our tag and its indices.
    if not re.fullmatch(r"[A-Za-z0-9._:/@+=-]{1,200}", job.name):
        raise ConfigError(
            f"job_name={job.name!r}: LSF takes up to 200 letters, digits and . _ - : / @ + ="
        )
    slots = _slots(job)
    # On one node, the span is for the slots that we ask for. The user's -n may be meant for many.
    span = requirements.span(slots if job.nodes > 1 else options.ncpus or job.cores, job.nodes)
    reserved = job.user_settings.get("reserved_memory", "")
    limit = f"-M {resources.limit(memory, slots, job.nodes, options, reserved)}" if memory else ""
    log = f"{job.log_stem}-{'%I' if job.array_size > 1 else 1}.out"
    project = job.billed_to
    lines = [
        f"-J {job.unique_name}",
        job.queue and f"-q {_quote(job.queue, 'queue')}",
        project and f"-P {_quote(project, 'project')}",
        f"-n {slots * job.nodes}",
        span,
        requirements.reservation(job, slots, limit),
        requirements.constraint(job),
        requirements.exclusion(job),
        limit,
        job.walltime_minutes and "-W {:02}:{:02}".format(*divmod(job.walltime_minutes, 60)),
        job.gpus and f'-gpu "{resources.gpus(job.gpus, job.gpu_type, options)}"',
        options.exclusive and "-x",
        options.reservation and f"-U {_quote(options.reservation, 'reservation')}",
        # Without -o, the output is mailed. Neither % nor " can be escaped.
        "-o /dev/null"
        if re.search(r'[%"]', job.log_stem)
        else f"-o {_quote(log, 'log_directory')}",
    ]
    return [f"#BSUB {line}" for line in lines if line]


@hookimpl
def edit_header(job: JobSpec, lines: list[str]) -> list[str]:
    return requirements.merged(requirements.with_memory_test(job, _slots(job), lines))


@hookimpl
def submit_command(job: JobSpec, script: Path, header: Sequence[str]) -> Command:
    name = job.unique_name + (f"[1-{job.array_size}]" if job.array_size > 1 else "")
    # The first two would hide or move the line that has the id.
    env = {"BSUB_QUIET": None, "BSUB_STDERR": None, **site.NO_RETRIES}
    if job.options.use_stdin:
        return Command(["bsub", "-J", name], stdin=script, env=env)
    if shlex.quote(str(script)) != str(script):
        raise ConfigError(
            f"With use_stdin=False, {script.parent} needs a plainer shared_temp_directory."
        )
    # Given a path, bsub ignores the directives, unless the site has told it otherwise.
    flags = [word for line in header for word in _words(re.sub(_NAME, "", line))[1:]]
    return Command(["bsub", *flags, "-J", name, str(script)], env=env)


@hookimpl
def parse_job_id(result: Result) -> str:
    # Never 0, which bkill takes for all of the user's jobs.
    return result.job_id(r".*Job <([1-9]\d*)> is submitted.*")


@hookimpl
def classify_failure(result: Result) -> Failure | None:
    return result.classify(_FAILURES)


@hookimpl
def find_submission(job: JobSpec) -> Dialogue[list[str]]:
    return (yield from bjobs.find(job.tag))


@hookimpl
def list_nodes() -> Dialogue[list[str]]:
    result = yield Command(["bhosts", "-w"])
    return re.findall(r"(?m)^(\S+) +(?:ok|closed|unavail|unreach)", result.checked().stdout)


@hookimpl
def name_array_elements(job_id: str, first: int, last: int) -> str:
    return f"{job_id}[{first}]" if first == last else f"{job_id}[{first}-{last}]"


@hookimpl
def job_variables(job: JobSpec) -> Variables:
    # An array's name may hold fewer kinds of characters than a plain job's.
    has_arrays = re.fullmatch(r"[\w.-]+", job.name) and "path_by_id" not in job.user_settings
    return Variables(
        job_id="${LSB_JOBID:-}",
        nodes=f"$({hosts.NAMES} | wc -l)",
        array_index="${LSB_JOBINDEX:-}" if has_arrays else "",
        cores=hosts.ALL_SLOTS_HERE if hosts.are_exclusive(job) else hosts.SLOTS_HERE,
        # In any other job, it is that of the shell which submitted it.
        gpu_ids="${CUDA_VISIBLE_DEVICES:-}" if job.gpus or "gpus" in job.user_settings else "",
    )


@hookimpl
def query_status(job: JobSpec, job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    version = site.version_of(job.options.lsf_version)
    has_fields, exclusive = not version or version >= (10,), hosts.are_exclusive(job)
    return (yield from bjobs.statuses(job_ids, has_fields=has_fields, exclusive=exclusive))


@hookimpl
def cancel(job_ids: Sequence[str]) -> Command:
    return Command(["bkill", *job_ids], env={**site.NO_RETRIES, **site.IN_ENGLISH})


def _slots(job: JobSpec) -> int:
    """On each node, going by the user's own -n if there is one."""
    own = job.user_settings.get("cores", "")
    return max(1, int(own) // job.nodes) if own.isdecimal() else job.options.ncpus or job.cores


def _quote(value: str, option: str) -> str:
    if value.startswith("#"):
        raise ConfigError(f"{option}={value!r} starts with '#', which LSF takes for a comment.")
    return quote(value, option)


def _words(line: str) -> list[str]:
    """LSF knows quotes, but no escapes."""
    return ["".join(word) for word in re.findall(r""""([^"]*)"|'([^']*)'|(\S+)""", line)]
