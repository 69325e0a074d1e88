"""``plugins`` and ``script``: what would happen, with nothing submitted."""

from __future__ import annotations

from typing import Any

import click

from jobqueue_core.batch.configure import configure, detected
from jobqueue_core.cli import output
from jobqueue_core.cli.flags import ClusterCommand
from jobqueue_core.errors import JobqueueError
from jobqueue_core.jobscript.script import Contact
from jobqueue_core.model import JobSpec, Variables
from jobqueue_core.plugins import registry
from jobqueue_core.plugins.chain import Plugins

_CAPABILITIES = {"query_status": "status", "find_submission": "find", "classify_failure": "retry"}


@click.command()
@output.json_flag
def plugins(as_json: bool) -> None:
    """List the installed schedulers, and which is detected here."""
    here = detected()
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
    job = JobSpec(options=chain.schema().declared_defaults())
    variables = chain.ask("job_variables", job=job) or Variables()
    if variables.array_index:
        found.append("arrays")
    return found


@click.command(cls=ClusterCommand)
@click.option("--explain", is_flag=True, help="Say where each value came from instead.")
@click.option("--pool", help="For this pool, where there are several.")
@output.json_flag
def script(
    scheduler: str, options: dict[str, Any], pool: str | None, explain: bool, as_json: bool
) -> None:
    """Print the job script and the submit command."""
    template = configure(scheduler, options, pool=pool)
    if explain or as_json:
        rows = [
            {"option": name, "value": given.value, "from": given.origin or "the command line"}
            for name, given in template.settings.origins.items()
            if given.value not in (None, (), {})
        ]
        rows += (
            {"option": name, "value": after, "from": "a plugin's adjust_job"}
            for name, after in vars(template.job()).items()
            if name in template.settings.origins and after != getattr(template.requested, name)
        )
        output.show(["option", "value", "from"], rows, as_json=as_json)
        return
    command = template.first_command(template.job())
    source = "(the text at the top)" if isinstance(command.stdin, str) else command.stdin
    click.echo(template.shown(Contact()))
    click.echo(f"# Submitted with: {command}{f' < {source}' if source else ''}")
