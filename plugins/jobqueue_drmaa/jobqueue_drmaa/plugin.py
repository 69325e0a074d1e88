"""The hooks of DRMAA, in the order of a job's life. Its directives are a native specification."""

from __future__ import annotations

import json
import re
import sys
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
    Interruption,
    JobSpec,
    JobState,
    Result,
    Status,
    Syntax,
    Variables,
    hookimpl,
)

_STATES = {
    JobState.PENDING: "queued_active undetermined",
    JobState.HELD: "system_on_hold user_on_hold user_system_on_hold",
    JobState.STUCK: "error_state",  # session.py's word for Grid Engine's Eqw.
    JobState.RUNNING: "running system_suspended user_suspended user_system_suspended",
    JobState.COMPLETED: "done",
    JobState.FAILED: "failed",  # Slurm's and PBS's libraries say this of any unknown job too.
}
_STATE_OF = {word: state for state, words in _STATES.items() for word in words.split()}
# Slurm's library files most errors under InternalException, so its words have to tell.
_FAILURES = {
    Failure.OUTAGE: r"DrmCommunicationException|DrmsInitException|"
    r"Unable to contact slurm controller|Socket timed out",
    Failure.LIMIT: r"TryLaterException|with more than \d+ tasks|Invalid job array spec",
}


@dataclass(frozen=True)
class Options:
    """The options of DRMAA."""

    native_specification: Annotated[
        str | None, "The scheduler's own flags, for all that DRMAA cannot say: `-pe smp 10`."
    ] = None
    library_path: Annotated[Path | None, "The DRMAA library. Unset, `$DRMAA_LIBRARY_PATH`."] = None


@hookimpl
def declare_options() -> type:
    return Options


@hookimpl
def directive_syntax() -> Syntax:
    return Syntax(prefix="")


@hookimpl
def adjust_job(job: JobSpec) -> None:
    if job.nodes > 1:
        raise ConfigError(f"nodes={job.nodes} is not supported on DRMAA.")
    for name in ("queue", "project", "account", "gpus"):
        if getattr(job, name):
            raise ConfigError(f"DRMAA cannot ask for {name}. Put it in native_specification=.")
    wanted = {"cores": job.cores > 1, "memory": job.memory, "walltime": job.walltime}
    if not job.options.native_specification and (unheard := [n for n in wanted if wanted[n]]):
        warnings.warn(
            f"DRMAA cannot ask for {' or '.join(unheard)}, so the workers may use more than the "
            "job has. Ask for it with native_specification=.",
            stacklevel=1,
        )


@hookimpl
def build_header(job: JobSpec) -> list[str]:
    return [job.options.native_specification] if job.options.native_specification else []


@hookimpl
def submit_command(job: JobSpec, script: Path, header: Sequence[str]) -> Command:
    plain = not set(job.log_stem) & set(",:$")
    index = "$drmaa_incr_ph$" if job.array_size > 1 else "1"
    template = {
        "name": job.unique_name,
        "command": str(script),
        "directory": str(job.working_directory),
        "output": f"{job.log_stem}-{index}.out" if plain else "/dev/null",
        "native_specification": " ".join(header),
        "size": job.array_size,
    }
    return _session(job, "submit", stdin=json.dumps(template, indent=2))


@hookimpl
def parse_job_id(result: Result) -> list[str]:
    return re.findall(r'"([^"]+)": "submitted"', result.stdout)


@hookimpl
def classify_failure(result: Result) -> Failure | None:
    return result.classify(_FAILURES)


@hookimpl
def job_variables() -> Variables:
    # DRMAA itself tells a job nothing, so these are the variables of whatever lies behind it.
    gpus = "${SGE_HGR_gpu:-${SGE_GPU:-${SLURM_GPUS_ON_NODE:+${CUDA_VISIBLE_DEVICES:-}}}}"
    return Variables(
        array_index=_first_of(
            "SGE_TASK_ID", "SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "LSB_JOBINDEX"
        ),
        cores=_first_of("NSLOTS", "SLURM_CPUS_ON_NODE", "NCPUS", "LSB_DJOB_NUMPROC"),
        gpu_ids=f"""$(echo "{gpus}" | sed '/[.]/d')""",  # 2.000000 is an amount, and no id.
    )


@hookimpl
def query_status(job: JobSpec, job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    result = yield _session(job, "status", *job_ids)
    try:
        words = json.loads(result.checked().stdout)
        return {job_id: _status(word) for job_id, word in words.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise result.unexpected() from None


@hookimpl
def cancel(job: JobSpec, job_ids: Sequence[str]) -> Command:
    return _session(job, "cancel", *job_ids)


def _status(word: str) -> Status:
    """DRMAA gives this one word, and so no node, no times and no cause."""
    if word == "error_state":
        return Status(_STATE_OF[word], "Eqw (qacct -j has the error)")
    return Status(
        _STATE_OF[word],
        "" if word in ("running", "done", "failed") else word,
        interruption=Interruption.SUSPENDED if word.endswith("_suspended") else None,
    )


def _session(job: JobSpec, *arguments: str, stdin: str | None = None) -> Command:
    # Without this room, Debian's library cannot load its allocator.
    env = {"GLIBC_TUNABLES": "glibc.rtld.optional_static_tls=16384"}
    if job.options.library_path:
        env["DRMAA_LIBRARY_PATH"] = str(job.options.library_path)
    program = str(Path(__file__).with_name("session.py"))
    return Command([sys.executable, program, *arguments], stdin=stdin, env=env)


def _first_of(*names: str) -> str:
    return "".join(f"${{{name}:-" for name in names) + "}" * len(names)
