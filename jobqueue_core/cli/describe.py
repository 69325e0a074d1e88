"""``plugins`` and ``script``: what would happen, with nothing submitted."""

from __future__ import annotations

from typing import Any

import click

from jobqueue_core.batch import detection, registry
from jobqueue_core.batch.blueprint import schema_of
from jobqueue_core.batch.gather import draw_up
from jobqueue_core.batch.plugins import Plugins
from jobqueue_core.batch.script import Contact
from jobqueue_core.cli import output
from jobqueue_core.cli.flags import ClusterCommand
from jobqueue_core.errors import JobqueueError
from jobqueue_core.model import JobSpec, Variables

_CAPABILITIES = {"query_status": "status", "find_submission": "find", "classify_failure": "retry"}


@click.command()
@output.json_flag
def plugins(as_json: bool) -> None:
    """List the installed schedulers, and which is detected here."""
    here = detection.detected()
    rows = []
    for name, (entry, *_) in registry.installed().items():
        row: dict[str, Any] = {
            "name": name,
            "distribution": entry.dist and entry.dist.name,
            "version": entry.dist and entry.dist.version,
            "detected": name in here,
            "capabilities": [],
            "problem": None,
        }
        try:
            row["capabilities"] = _capabilities(Plugins(name))
        except JobqueueError as error:
            row["problem"] = str(error)
        rows.append(row)
    output.show(list(rows[0]), rows, as_json=as_json)


def _capabilities(chain: Plugins) -> list[str]:
    found = [word for hook, word in _CAPABILITIES.items() if chain.has(hook)]
    job = JobSpec(options=schema_of(chain).own_defaults())
    variables = chain.call("job_variables", Variables | None, job=job) or Variables()
    return found + ["arrays"] * bool(variables.array_index)


@click.command(cls=ClusterCommand)
@click.option("--explain", is_flag=True, help="Say where each value came from instead.")
@click.option("--pool", help="For this pool, where there are several.")
@output.json_flag
def script(
    scheduler: str, options: dict[str, Any], pool: str | None, explain: bool, as_json: bool
) -> None:
    """Print the job script and the submit command."""
    blueprint = draw_up(scheduler, options, pool=pool)
    if explain or as_json:
        rows = [
            {"option": name, "value": given.value, "from": given.origin or "the command line"}
            for name, given in blueprint.settings.origins.items()
            if given.value not in (None, (), {})
        ]
        rows += (
            {"option": name, "value": after, "from": "a plugin's adjust_job"}
            for name, after in vars(blueprint.job()).items()
            if after != getattr(blueprint.requested, name) and name in blueprint.settings.origins
        )
        output.show(["option", "value", "from"], rows, as_json=as_json)
        return
    command = blueprint.submit_command(blueprint.job())
    source = "(the text at the top)" if isinstance(command.stdin, str) else command.stdin
    click.echo(blueprint.shown(Contact()))
    click.echo(f"# Submitted with: {command}{f' < {source}' if source else ''}")
