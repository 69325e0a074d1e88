"""The command group, and how mistakes are shown."""

from __future__ import annotations

import importlib
import pkgutil
import warnings
from typing import Any

import click

from jobqueue_core import JobqueueError, __version__
from jobqueue_core.logs import as_text

# Each command's name, and its module and function.
_COMMANDS = {
    "plugins": "describe:plugins",
    "script": "describe:script",
    "doctor": "doctor:doctor",
    "start": "start:start",
    "scale": "steering:scale",
    "adapt": "steering:adapt",
    "budget": "steering:budget",
    "resume": "steering:resume",
    "stop": "steering:stop",
    "status": "following:status",
    "wait": "following:wait",
    "ps": "clusters:ps",
    "logs": "clusters:logs",
    "report": "report:report",
    "cleanup": "clusters:cleanup",
    "new-plugin": "scaffold:new_plugin",
    "record": "record:record",
}


class _Group(click.Group):
    """Loads a command only when it is needed, and shows errors without a traceback."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        try:
            importlib.import_module("dask")  # It reads the config files, and names a malformed one.
        except ValueError as error:
            raise click.ClickException(str(error)) from error
        command: click.Command = pkgutil.resolve_name(f"jobqueue_core.cli.{_COMMANDS[name]}")
        return command

    def invoke(self, context: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                return super().invoke(context)
            except JobqueueError as error:
                raise click.ClickException(str(error)) from error
            except OSError as error:
                if not error.filename:  # Such as a closed pipe, which click handles.
                    raise
                raise click.FileError(str(error.filename), error.strerror) from error


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    click.echo(as_text(f"Warning: {message}"), err=True)


@click.group("jobqueue", cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="jobqueue")
def main() -> None:
    """Dask on HPC batch schedulers."""
