"""``report``: the bill of a cluster that runs, has closed or has crashed."""

from __future__ import annotations

import json

import click

from jobqueue_core.cli import output
from jobqueue_core.costs import find_report, report_as_json
from jobqueue_core.detached import cluster_logs


@click.command()
@click.argument("name", required=False)
@output.json_flag
def report(name: str | None, as_json: bool) -> None:
    """Show what a cluster has cost, by default your latest."""
    found = find_report(name, cluster_logs())
    click.echo(json.dumps(report_as_json(found), indent=2) if as_json else repr(found))
