"""A cluster inside a job that already holds its nodes: `local`, with the scheduler's launcher."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from jobqueue_core.batch.request import JobRequest
from jobqueue_core.batch.template import JobTemplate
from jobqueue_core.errors import ConfigError
from jobqueue_core.model import Command
from jobqueue_core.options import schema

# The options that are not about submitting, and so keep their meaning inside an allocation.
_CARRIED_GROUPS = (
    schema.ScriptOptions,
    schema.WorkerOptions,
    schema.LifetimeOptions,
    schema.ClusterOptions,
)
# These keep it too, but `local` may have a better default.
_CARRIED_IF_SET = ("job_name", "poll_interval", "command_timeout", "shared_temp_directory")


def granted(request: JobRequest) -> dict[str, int]:
    """The nodes of the job that this process is in, and the cores and memory of this one."""
    variables, scheduler = request.variables(request.job()), request.plugins.name
    if not variables.nodes:
        raise ConfigError(f"in_allocation is not supported on {scheduler}.")
    names = ("nodes", "cores", "memory")
    code = "; ".join(f'echo "{getattr(variables, name)}"' for name in names)
    lines = request.run(Command(["/bin/sh", "-c", code])).stdout.split("\n")
    found = {}
    for name, text in zip(names, lines, strict=False):
        if text.strip().isdecimal() and int(text):
            found[name] = int(text)
    if "nodes" not in found:
        raise ConfigError(
            f"in_allocation=True, but this process is not inside a job of {scheduler}."
        )
    return found


def as_local(template: JobTemplate, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `local` for one job that fills the allocation."""
    settings, job = template.settings, template.job()
    carried = [field.name for group in _CARRIED_GROUPS for field in dataclasses.fields(group)]
    carried += [name for name in _CARRIED_IF_SET if not settings.is_core_default(name)]
    options = {name: settings.origins[name].value for name in carried}
    return options | {
        "nodes": job.nodes,
        "cores": job.cores,
        "memory": job.memory,
        "gpus": job.gpus if keywords.get("gpus") else None,
        "launcher": template.launcher,
        "log_directory": settings.job.log_directory,
        "n_workers": template.shape.workers,
        "in_allocation": True,
        "replace": False,
    }
