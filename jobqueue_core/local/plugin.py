"""The hooks of `local`, which is an ordinary plugin."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jobqueue_core import (
    Command,
    CommandError,
    Dialogue,
    JobSpec,
    JobState,
    Result,
    Status,
    SubmitError,
    Variables,
    hookimpl,
)

_JOBS = [sys.executable, str(Path(__file__).with_name("jobs.py"))]


@dataclass(frozen=True)
class Options:
    """Only new defaults for options of the core."""

    scheduler_host: str = "127.0.0.1"
    poll_interval: str = "2s"  # There is no shared scheduler to spare.


@hookimpl
def declare_options() -> type:
    return Options


@hookimpl
def build_header() -> list[str]:
    return []


@hookimpl
def submit_command(job: JobSpec, script: Path) -> Command:
    return Command([*_JOBS, "submit", str(script), str(job.array_size), job.log_stem, job.tag])


@hookimpl
def parse_job_id(result: Result) -> list[str]:
    ids = re.findall(r"(?m)^[0-9]+$", result.stdout)
    if result.returncode != 0:
        raise SubmitError(result.message, ids)
    return ids


@hookimpl
def job_variables() -> Variables:
    return Variables(array_index="$JOBQUEUE_LOCAL_INDEX")


@hookimpl
def query_status(job: JobSpec, job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    if sys.platform != "linux":
        ids = _listed((yield Command([*_JOBS, "list", _cluster_of(job)])))
    else:  # To start a Python for each poll would take a twentieth of a core.
        files = {f"/proc/{job_id}/environ": job_id for job_id in job_ids}
        tag = f"JOBQUEUE_LOCAL_TAG={_cluster_of(job)}-"
        result = yield Command(["grep", "-lsF", tag, *files], env={"GREP_OPTIONS": None})
        # It exits with 1 if no file matches, and with 2 if one is missing.
        if result.returncode not in (0, 1, 2) or result.stderr:
            raise CommandError(result.message)
        if not files.keys() >= set(found := result.stdout.splitlines()):
            raise result.unexpected()
        ids = [files[name] for name in found]
    return dict.fromkeys(ids, Status(JobState.RUNNING))


@hookimpl
def find_submission(job: JobSpec) -> Dialogue[list[str]]:
    result = yield Command([*_JOBS, "list", job.tag])
    return _listed(result)


@hookimpl
def cancel(job: JobSpec, job_ids: Sequence[str]) -> Command:
    return Command([*_JOBS, "cancel", _cluster_of(job), *job_ids])


def _listed(result: Result) -> list[str]:
    ids = result.checked().stdout.split()
    if not all(map(str.isdecimal, ids)):
        raise result.unexpected()
    return ids


def _cluster_of(job: JobSpec) -> str:
    return job.tag.rpartition("-")[0]
