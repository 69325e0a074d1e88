"""The command group, and how mistakes are shown."""

from __future__ import annotations

import warnings
from typing import Any

import click

from jobqueue_core import JobqueueError, __version__
from jobqueue_core.cli import clusters, describe, doctor, record, scaffold, start


class _Group(click.Group):
    def invoke(self, context: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                return super().invoke(context)
            except JobqueueError as error:
                raise click.ClickException(str(error)) from error


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    click.echo(f"Warning: {message}", err=True)


@click.group("jobqueue", cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="jobqueue")
def main() -> None:
    """Dask on HPC batch schedulers."""


for _command in (
    describe.plugins,
    describe.script,
    doctor.doctor,
    start.start,
    clusters.ps,
    clusters.logs,
    clusters.cleanup,
    scaffold.new_plugin,
    record.record,
):
    main.add_command(_command)
