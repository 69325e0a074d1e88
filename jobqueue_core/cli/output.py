"""Tables for people, and JSON for programs."""

from __future__ import annotations

import io
import json
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jobqueue_core.logs import as_text
from jobqueue_core.views.text import printable

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_COLOURS = {
    "running": "green",
    "alive": "green",
    "draining": "yellow",
    "held": "yellow",
    "resting": "blue",
}
_COLOURS |= dict.fromkeys(("failed", "stuck", "dead", "stopped"), "red")
_CHARACTERS_AT_ONCE = 2**16


def table(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> Table:
    shown = Table(box=None, pad_edge=False)
    for column in columns:
        shown.add_column(column.upper(), overflow="fold")
    for row in rows:
        shown.add_row(*(_cell(row[column]) for column in columns))
    return shown


def console() -> Console:
    """In a pipe it has no colour, and folds no line."""
    return Console(width=None if Console().is_terminal else 10_000)


def show(
    columns: Sequence[str], rows: Sequence[Mapping[str, Any]], *, as_json: bool = False
) -> None:
    if as_json:
        click.echo(json.dumps(rows, indent=2, default=str))
        return
    screen = console()
    with screen.capture() as captured:
        screen.print(table(columns, rows))
    click.echo(re.sub(r" +\n", "\n", captured.get()), nl=False)


def show_log(log: BinaryIO) -> None:
    """A pipe gets the exact bytes, and a terminal only text."""
    if not sys.stdout.isatty():
        shutil.copyfileobj(log, sys.stdout.buffer)
        return
    with io.TextIOWrapper(log, "utf-8", "backslashreplace") as text:
        while words := text.read(_CHARACTERS_AT_ONCE):
            sys.stdout.buffer.write(as_text(words).encode(sys.stdout.encoding, "backslashreplace"))


def _cell(value: object) -> Text:
    if isinstance(value, bool):
        text = "yes" if value else "no"
    elif isinstance(value, list):
        text = ", ".join(map(str, value))
    else:
        text = "" if value is None else str(value)
    # As Text, it is never read as markup. The scheduler's words may hold terminal codes too.
    return Text(printable(text), style=_COLOURS.get(text, ""))
