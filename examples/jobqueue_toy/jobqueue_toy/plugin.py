from collections.abc import Sequence
from pathlib import Path

from jobqueue_core import Command, ConfigError, JobSpec, Result, hookimpl


@hookimpl
def build_header(job: JobSpec) -> list[str]:
    for option in ("queue", "project", "account", "gpus"):
        if getattr(job, option):
            raise ConfigError(f"toy cannot ask for {option}.")
    return [f"#TOY --cores {job.cores}"]


@hookimpl
def submit_command(job: JobSpec, script: Path) -> Command:
    return Command(["toysub", str(script)])


@hookimpl
def parse_job_id(result: Result) -> str:
    return result.job_id(r"Queued as (\d+)")


@hookimpl
def cancel(job_ids: Sequence[str]) -> Command:
    return Command(["toydel", *job_ids])
