"""A cluster inside a job that already holds its nodes: `local`, with the scheduler's launcher."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from jobqueue_core.batch.blueprint import Blueprint
from jobqueue_core.errors import ConfigError
from jobqueue_core.model import Command
from jobqueue_core.options import schema

_CARRIED_OVER = (schema.ScriptOptions, schema.WorkerOptions, schema.ClusterOptions)


def granted(blueprint: Blueprint) -> dict[str, int]:
    """The nodes of the job that this process is in, and the cores and memory of this one."""
    variables, name = blueprint.variables(blueprint.job()), blueprint.plugins.name
    if not variables.nodes:
        raise ConfigError(f"in_allocation is not supported on {name}.")
    names = ("nodes", "cores", "memory")
    code = "; ".join(f'echo "{getattr(variables, each)}"' for each in names)
    lines = blueprint.run(Command(["/bin/sh", "-c", code])).stdout.split("\n")
    found = {
        n: int(text) for n, text in zip(names, lines, strict=False) if text.strip().isdecimal()
    }
    if not found.get("nodes"):
        raise ConfigError(f"in_allocation=True, but this process is not inside a job of {name}.")
    return {name: amount for name, amount in found.items() if amount}


def as_local(blueprint: Blueprint, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `local` for one job that fills the allocation."""
    origins, job = blueprint.settings.origins, blueprint.job()
    carried = (field.name for group in _CARRIED_OVER for field in dataclasses.fields(group))
    options = {name: origins[name].value for name in (*carried, "shared_temp_directory")}
    return options | {
        "nodes": job.nodes,
        "cores": job.cores,
        "memory": job.memory,
        "gpus": keywords.get("gpus"),
        "log_directory": blueprint.settings.job.log_directory,
        "n_workers": blueprint.shape.workers,
        "in_allocation": True,
        "replace": False,
    }
