"""HTCondor's hooks, in the order of a job's life. Its directives are a submit description."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from jobqueue_core import (
    Bytes,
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
from jobqueue_htcondor import ads


def _key(names: str) -> str:
    return rf"(?i)^(?:{names})\s*=\s*(.*)"


# Attributes by which sites such as CERN and DESY take a time limit, in seconds.
_SITE_RUNTIME = r"(?:\+|MY\.)(?:Max|Request)Runtime"

# dask-jobqueue worked its requests out from these attributes, so a user could set them instead.
_OLD_REQUESTS = {
    "DaskWorkerCores": ("RequestCpus", "MY.DaskWorkerCores"),
    "DaskWorkerMemory": ("RequestMemory", "floor(MY.DaskWorkerMemory / 1048576)"),
    "DaskWorkerDisk": ("RequestDisk", "floor(MY.DaskWorkerDisk / 1024)"),
}

_SETTINGS = {
    "name": _key("batch_name"),
    "array": r"(?i)^queue\b",
    "account": _key("accounting_group"),
    "project": _key(r"(?:\+|MY\.)ProjectName"),
    "cores": _key("request_?cpus"),
    "memory": _key("request_?memory"),
    "disk": _key("request_?disk"),
    "gpus": _key("request_?gpus"),
    "walltime": r"(?i)^(?:periodic_remove\s*=.*EnteredCurrentStatus\)?\s*>|"
    rf"allowed_\w+_duration\s*=|{_SITE_RUNTIME}\s*=(?=\s*\d+$))\s*(.*)",
    "unread limit": rf"(?i)^((?:\+|MY\.)JobFlavour|{_SITE_RUNTIME}(?!\s*=\s*\d+$))\s*=",
    "removal": _key("periodic_remove"),
    "output": _key("output"),
    "error": _key("error"),
    **{name: _key(rf"(?:\+|MY\.){name}") for name in _OLD_REQUESTS},
    "gpu type": _key("require_gpus"),
    "results": _key("transfer_output_files"),
    "files": _key("transfer_input_files"),
    "transfer": _key("should_transfer_files"),
    "program": _key("executable|arguments"),
}

_FAILURES = {
    Failure.OUTAGE: r"Can't find address|Failed to connect|SECMAN:200\d|CEDAR:600\d",
    Failure.LIMIT: r"MAX_JOBS_(PER_OWNER|PER_SUBMISSION|SUBMITTED)",
    Failure.GONE: r"Job \S+ not found|Couldn't find/remove|already marked for removal",
}


@dataclass(frozen=True)
class Options:
    """The options of HTCondor."""

    disk: Annotated[Bytes | None, "Disk space per job."] = None
    constraint: Annotated[str | None, "Expression that the nodes must meet: `requirements`."] = None


@hookimpl
def detect() -> Dialogue[bool]:
    result = yield Command(["condor_version"])
    return "CondorVersion" in result.stdout


@hookimpl
def declare_options() -> type:
    return Options


@hookimpl
def inspect_site(job: JobSpec) -> dict[str, object]:
    found: dict[str, object] = {}
    if "memory" not in job.user_settings:
        found["memory"] = f"{job.cores}GiB"  # Else it gets 128 MB, in which a worker only pauses.
    logs = (job.user_settings.get(stream, "").lower() for stream in ("output", "error"))
    if any("$(cluster" in log and "$(proc" not in log for log in logs):
        found["arrays"] = False  # The jobs of one submission would overwrite each other's file.
    return found


@hookimpl
def directive_syntax() -> Syntax:
    return Syntax(prefix="", settings=_SETTINGS, bare_walltimes=("S",))


@hookimpl
def adjust_job(job: JobSpec) -> None:
    if job.nodes > 1:
        raise ConfigError(f"nodes={job.nodes} is not supported on HTCondor.")
    if job.queue:
        raise ConfigError("HTCondor has no queue. Choose nodes with constraint=.")
    own = job.user_settings
    if "program" in own:
        _warn("Ignoring executable and arguments in job_extra_directives. Use python= instead.")
    if "unread limit" in own and not job.walltime and "walltime" not in own:
        _warn(
            f"The time limit that {own['unread limit']} stands for is not known here, so jobs are "
            "not drained before it. Set walltime= to that limit."
        )


@hookimpl
def build_header(job: JobSpec) -> list[str]:
    seconds = job.walltime and int(job.walltime.total_seconds())
    # "$" starts a macro. Where the folder is shared, the script writes its own log regardless.
    log = "/dev/null" if "$" in job.log_stem else f"{job.log_stem}-$INT(JobqueueIndex).out"
    settings = {
        "batch_name": _text(job.unique_name, "job_name"),
        "accounting_group": job.account and _text(job.account, "account"),
        "MY.ProjectName": job.project and f'"{_text(job.project, "project")}"',
        "RequestCpus": job.cores,
        # A pool may refuse a size that has no unit.
        "RequestMemory": job.memory and f"{job.memory_mib}M",
        "RequestDisk": job.options.disk and f"{-(-job.options.disk // 1024)}K",
        "RequestGpus": job.gpus,
        "require_gpus": job.gpu_type and f'regexp("{job.gpu_type}", DeviceName, "i")',
        "periodic_remove": seconds
        and f"JobStatus == 2 && time() - EnteredCurrentStatus > {seconds}",
        "Output": log,
        "Error": log,
        "transfer_output_files": '""',  # Otherwise all that the workers spilled comes back.
    }
    settings.update(_OLD_REQUESTS[name] for name in _OLD_REQUESTS.keys() & job.user_settings)
    return [f"{key} = {value}" for key, value in settings.items() if value]


@hookimpl
def edit_header(job: JobSpec, lines: list[str]) -> list[str]:
    lines = [line for line in lines if not re.match(_SETTINGS["program"], line)]
    lines = [*_old_attributes(job, lines), *lines]
    own = [line for line in lines if re.match(_key("requirements"), line)]
    tests = [f"({job.options.constraint})"] if job.options.constraint else []
    # The job is kept off the excluded nodes, save those that the user's requirements name.
    named = re.findall(r"[\w.-]+", " ".join([*own, *tests]).lower())
    tests += [
        f'TARGET.Machine != "{node}"'
        for node in job.excluded_nodes
        if re.fullmatch(r"[\w.-]+", node, re.A) and node.lower() not in named
    ]
    if not tests:
        return lines
    # The macro stands for whatever the lines above require, or else for true.
    return [*lines, f"requirements = ($(requirements:true)) && {' && '.join(tests)}"]


@hookimpl
def submit_command(job: JobSpec, script: Path, header: Sequence[str]) -> Command:
    for line in header:
        if "$$(" in line or line.endswith("\\"):  # The first has been seen to crash the schedd.
            raise ConfigError(f"The directive {line!r} holds '$$(', or ends in a backslash.")
    inputs = _text(f"{job.inputs}/", "shared_temp_directory", ",")
    # The last of a key wins, so nothing of the user's undoes these.
    ours = {
        "JobqueueIndex": "$(Process) + 1",
        "batch_name": job.unique_name,
        "executable": script,
        "transfer_input_files": ", ".join(filter(None, (job.user_settings.get("files"), inputs))),
        "transfer_executable": "True",  # A user's False was meant for dask-jobqueue's /bin/sh.
        "leave_in_queue": "False",  # With -spool, an ended job would stay, and its key with it.
    }
    if job.user_settings.get("transfer", "").upper() == "NO":
        del ours["transfer_input_files"], ours["transfer_executable"]
        header = [line for line in header if not line.startswith("transfer_output_files")]
    lines = [*header, *(f"{key} = {value}" for key, value in ours.items())]
    if "transfer_input_files" in ours:
        lines.append("encrypt_input_files = $(encrypt_input_files), *key.pem")
    description = "\n".join([*lines, f"queue {job.array_size}", ""])
    return Command(["condor_submit", "-terse"], stdin=description)


@hookimpl
def parse_job_id(result: Result) -> list[str]:
    first, last = result.job_id(r"(\d+\.0 - \d+\.\d{1,6})").split(" - ")
    return [f"{first[:-2]}.{process}" for process in range(int(last.partition(".")[2]) + 1)]


@hookimpl
def classify_failure(result: Result) -> Failure | None:
    return result.classify(_FAILURES)


@hookimpl
def find_submission(job: JobSpec) -> Dialogue[list[str]]:
    return (yield from ads.find(job.tag))


@hookimpl
def list_nodes() -> Dialogue[list[str]]:
    result = yield Command(["condor_status", "-af", "Machine"])
    return result.checked().stdout.split()


@hookimpl
def job_variables() -> Variables:
    def attribute(name: str, ad: str) -> str:  # No variable holds these.
        return f"$(sed -n 's/^{name} = //p' \"$_CONDOR_{ad}_AD\")"

    return Variables(
        array_index=f"$(({attribute('ProcId', 'JOB')} + 1))",
        cores=attribute("Cpus", "MACHINE"),
        # HTCondor sets this also for a slot without GPUs, to a device that does not exist.
        gpu_ids="""$(! grep -qi '^GPUs = [1-9]' "$_CONDOR_MACHINE_AD" """
        """|| echo "${CUDA_VISIBLE_DEVICES:-}")""",
        memory=f"$(({attribute('Memory', 'MACHINE')} * 1048576))",
        inputs="${_CONDOR_SCRATCH_DIR:-}",
    )


@hookimpl
def query_status(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    return (yield from ads.statuses(job_ids))


@hookimpl
def cancel(job_ids: Sequence[str]) -> Command:
    return Command(["condor_rm", *job_ids])


def _old_attributes(job: JobSpec, lines: Sequence[str]) -> list[str]:
    """Those that dask-jobqueue defined, if the user's own directives refer to them."""
    values = {
        "MY.JobId": '"$(ClusterId).$(ProcId)"',
        "MY.DaskWorkerName": f'"{job.unique_name}"',
        "MY.DaskWorkerCores": job.cores,
        "MY.DaskWorkerMemory": job.memory,
        "MY.DaskWorkerDisk": job.options.disk,
        "LogDirectory": job.log_directory,
    }
    used = re.findall(r"\w+", " ".join(line.partition("=")[2] for line in lines).lower())
    return [
        f"{name} = {value}"
        for name, value in values.items()
        if value and name.removeprefix("MY.").lower() in used
    ]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _text(value: str, option: str, also_refused: str = "") -> str:
    """A value runs to the end of its line, so it needs checking but no quotes."""
    quote(value, option, refuse='$"\\' + also_refused)
    if re.search(r"^\s|\s$", value):
        raise ConfigError(f"{option}={value!r} starts or ends with a space, which HTCondor drops.")
    return value
