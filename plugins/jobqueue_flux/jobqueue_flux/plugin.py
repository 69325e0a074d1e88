"""Flux's hooks, in the order of a job's life. Its directives are the flags of ``flux submit``.

``flux submit`` starts quickly and makes many jobs at once, but would run the script on every
node. So a job of several nodes goes through ``flux batch``, which runs it once. So does every job
on an instance that takes no other kind, as system instances often do.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from jobqueue_core import (
    Command,
    CommandError,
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
from jobqueue_flux import listing

_SETTINGS = {
    "name": Syntax.flag("--job-name"),
    "queue": Syntax.flag("-q", "--queue"),
    "account": Syntax.flag("-B", "--bank"),
    "nodes": Syntax.flag("-N", "--nodes"),
    "tasks": Syntax.flag("-n", "--ntasks", "--nslots", "--tasks-per-node", "--tasks-per-core"),
    "cores": Syntax.flag("-c", "--cores-per-task", "--cores-per-slot"),
    "gpus": Syntax.flag("-g", "--gpus-per-task", "--gpus-per-slot"),
    "exclusive": r"(?:^|\s)(-x|--exclusive)\b",
    "walltime": Syntax.flag("-t", "--time-limit"),
    "output": Syntax.flag("--output"),
    "error": Syntax.flag("--error"),
    "array": Syntax.flag("--cc", "--bcc"),
}

_FAILURES = {
    Failure.OUTAGE: r"Unable to connect to Flux|broker is offline|Connection reset",
    # The second is flux-accounting's. "Direct job submission" is disabled for good.
    Failure.LIMIT: r"(?<!Direct )job submission (to \S+ )?is disabled|max active jobs",
    Failure.GONE: r"job is inactive|unknown job id",
}

_NEEDS_INSTANCE = "Direct job submission"
# What `flux submit` calls a task, `flux batch` calls a slot.
_FOR_EACH_TASK = r"^(--(?:cores|gpus)-per-)task"

# A job's cores, or in a `flux batch` script those of its first node.
_CORES = (
    '$(if [ -n "${FLUX_JOB_ID:-}" ]; then '
    "echo $(($(flux job info $FLUX_JOB_ID R | flux R decode --count=core) / FLUX_JOB_NNODES)); "
    "else flux resource R --include=0 | flux R decode --count=core; fi 2>/dev/null)"
)
# Only a nested instance has a job id, and only there does the launcher stay on the job's nodes.
_NODES = (
    '$([ -z "${FLUX_JOB_ID:-}" ] && flux getattr jobid >/dev/null 2>&1 && flux getattr size || :)'
)

# It is -1 in a job that has no GPUs.
_GPUS = "$(echo ${CUDA_VISIBLE_DEVICES:-} | sed '/^-/d')"


@dataclass(frozen=True)
class Options:
    """Flux's own options, and a default walltime, without which a limited queue refuses a job."""

    walltime: str = "30m"
    constraint: Annotated[
        str | None, "What the nodes must be, as `--requires` takes it: `bigmem`."
    ] = None
    exclusive: Annotated[bool, "Share the nodes with no other job."] = False
    # The core's own, which is declared so that the hooks can read it.
    arrays: bool = True


@hookimpl
def detect() -> Dialogue[bool]:
    # It needs a running instance, and other programs named flux do not know it.
    result = yield Command(["flux", "getattr", "size"])
    return result.returncode == 0 and result.stdout.strip().isdecimal()


@hookimpl
def declare_options() -> type:
    return Options


@hookimpl
def inspect_site() -> Dialogue[dict[str, object]]:
    result = yield Command(["flux", "config", "get", "ingest.validator.plugins"])
    return {"arrays": False} if "require-instance" in result.stdout else {}


@hookimpl
def directive_syntax() -> Syntax:
    return Syntax(prefix="", settings=_SETTINGS, bare_walltimes=("M",))


@hookimpl
def adjust_job(job: JobSpec) -> None:
    if job.user_settings.keys() & {"nodes", "tasks"}:
        raise ConfigError(
            "On Flux, a directive for nodes or tasks would run the job script several times. "
            "Set nodes= and cores= instead."
        )


@hookimpl
def build_header(job: JobSpec) -> list[str]:
    options = job.options
    index = "{cc}" if job.array_size > 1 else "1"
    log = _literal(job.log_stem, "log_directory")
    excluded = ",".join(node for node in job.excluded_nodes if re.fullmatch(r"[\w.-]+", node, re.A))
    lines = [
        f"-N {job.nodes}",
        f"-n {job.nodes}",  # Without it, -N takes whole nodes.
        f"-c {job.cores}",
        job.gpus and f"-g {job.gpus}",
        job.walltime and f"-t {job.walltime.total_seconds():.0f}s",
        job.queue and _flag("--queue", job.queue, "queue"),
        job.billed_to and _flag("--bank", job.billed_to, "account or project"),
        options.constraint and _flag("--requires", options.constraint, "constraint"),
        options.exclusive and "--exclusive",
        excluded and f"--requires=-host:{excluded}",  # A job must meet every --requires.
        f"--output={shlex.quote(f'{log}-{index}.log')}",
        "output" not in job.user_settings and "-o output.mode=append",
    ]
    return [line for line in lines if line]


@hookimpl
def build_launcher(job: JobSpec) -> str:
    # In the job's own instance, this takes all that the job holds on each node.
    return f"flux run -N {job.nodes}"


@hookimpl
def submit_command(job: JobSpec, script: Path, header: Sequence[str]) -> Command:
    name = _literal(job.unique_name, "job_name")
    naming = [f"--job-name={name}"]
    if job.array_size > 1:
        naming = [f"--job-name={name}.{{cc}}", f"--cc=1-{job.array_size}"]
    flags = [word for line in header for word in _words(line)]
    argv = ["flux", "submit", *flags, *naming, _literal(str(script), "shared_temp_directory")]
    is_direct = job.nodes == 1 and job.options.arrays
    return Command(argv if is_direct else _as_batch(argv), env=listing.PLAIN_IDS)


@hookimpl
def parse_job_id(job: JobSpec, result: Result) -> Dialogue[list[str]]:
    ids = listing.ids_in(result.stdout)
    sent = result.command
    if _NEEDS_INSTANCE in result.stderr and sent and "submit" in sent.argv and not ids:
        # The rule can also be set where inspect_site does not see it.
        return (yield from _submit_as_batch(sent, job.array_size))
    if result.returncode != 0 or len(ids) != job.array_size:
        raise SubmitError(result.message, ids)  # Copies can be refused one by one.
    if job.array_size == 1:
        return ids
    # Flux prints the ids as its validators finish, which is not in the order of the copies.
    try:
        return listing.with_tag((yield from listing.jobs(ids)), job.tag)
    except CommandError as error:
        raise SubmitError(str(error), ids) from error


@hookimpl
def classify_failure(result: Result) -> Failure | None:
    return result.classify(_FAILURES)


@hookimpl
def find_submission(job: JobSpec) -> Dialogue[list[str]]:
    return listing.with_tag((yield from listing.jobs(["--count=0", "--filter=active"])), job.tag)


@hookimpl
def job_variables(job: JobSpec) -> Variables:
    return Variables(
        job_id="${FLUX_JOB_ID:-${FLUX_ENCLOSING_ID:-}}",
        array_index="" if job.nodes > 1 else "${FLUX_JOB_CC:-}",  # flux batch has no --cc.
        cores=_CORES,
        nodes=_NODES,
        # In any other job, it may be that of the shell which submitted it.
        gpu_ids=_GPUS if job.gpus or "gpus" in job.user_settings else "",
    )


@hookimpl
def query_status(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    return {job.id: job.status for job in (yield from listing.jobs(job_ids))}


@hookimpl
def cancel(job_ids: Sequence[str]) -> Command:
    return Command(["flux", "cancel", *job_ids])


def _as_batch(argv: Sequence[str], *flags: str) -> list[str]:
    verb = argv.index("submit")
    rest = (re.sub(_FOR_EACH_TASK, r"\1slot", word) for word in argv[verb + 1 :])
    return [*argv[:verb], "batch", *flags, *(word for word in rest if not word.startswith("--cc="))]


def _submit_as_batch(refused: Command, copies: int) -> Dialogue[list[str]]:
    ids: list[str] = []
    for copy in range(1, copies + 1):
        words = _as_batch(refused.argv, f"--env=FLUX_JOB_CC={copy}")
        result = yield replace(refused, argv=[word.replace("{cc}", str(copy)) for word in words])
        ids += listing.ids_in(result.stdout)
        if result.returncode != 0 or len(ids) != copy:
            raise SubmitError(result.message, ids)
    return ids


def _literal(text: str, option: str) -> str:
    """Flux fills in what stands in braces, and has no way to escape them everywhere."""
    quote(text, option, refuse="{}")
    return text


def _flag(flag: str, value: str, option: str) -> str:
    return f"{flag}={shlex.quote(_literal(value, option))}"


def _words(directive: str) -> list[str]:
    """A user may have copied it from a batch script, with its prefix."""
    try:
        return shlex.split(re.sub(r"^#\s*(flux|FLUX):", "", directive), comments=True)
    except ValueError as problem:
        raise ConfigError(f"Cannot use {directive!r} in job_extra_directives: {problem}.") from None
