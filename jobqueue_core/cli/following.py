"""``status`` and ``wait``: how far a detached cluster has got. Neither connects, or resumes it."""

from __future__ import annotations

import contextlib
import json
import shlex
import time
from typing import Any

import click
from rich.live import Live
from rich.text import Text

from jobqueue_core.cli import output
from jobqueue_core.detached import status_of
from jobqueue_core.errors import JobqueueError
from jobqueue_core.logs import as_text
from jobqueue_core.views import text

_COUNTS = ("done", "running", "waiting", "failed")
_IN_JSON = (
    *("state", "reason", *_COUNTS, "errors", "seconds_left", "jobs", "scheduler_job"),
    *("core_hours", "max_core_hours", "warning", "as_of"),
)
# Seconds between two looks, and between two lines in a pipe.
_BETWEEN_LOOKS, _BETWEEN_LINES = 1, 30
# Tasks that were sent just before the wait began show in the status within these seconds.
_ON_THEIR_WAY = 2


@click.command()
@click.argument("name")
@output.json_flag
def status(name: str, as_json: bool) -> None:
    """Show a detached cluster's tasks, jobs and spending, and why it has stopped if it has."""
    found = status_of(name)
    if as_json:
        click.echo(json.dumps({key: found.get(key) for key in _IN_JSON}, indent=2))
        return
    jobs = [f"{count} {state}" for state, count in found.get("jobs", {}).items()]
    jobs += [f"the scheduler_job {found['scheduler_job']}"] if found["scheduler_job"] else []
    limit, left = found.get("max_core_hours"), found.get("seconds_left")
    rows = {
        name: f"{found['state']}. {found['reason']}".strip(),
        "Tasks": _counts(found),
        "Jobs": ", ".join(jobs) or "none",
        "Core-hours": text.hours(found.get("core_hours", 0))
        + (f" of {limit:.12g}" if limit else ""),
        "Time left": f"about {text.duration(left)}"
        if left is not None
        else _is_busy(found) and "not yet known",
        "Last warning": _is_busy(found) and found["state"] == "running" and found.get("warning"),
        "Errors": "\n".join(found.get("errors", ())),
        "To go on": _how_to_go_on(name, found),
    }
    for label, words in rows.items():
        if words:
            click.echo(as_text(f"{label + ':':<14}{words}").replace("\n", "\n" + " " * 14))


@click.command()
@click.argument("name")
def wait(name: str) -> None:
    """Show progress until the work is done. Exit 1 if tasks failed, or if it cannot go on."""
    screen, began, shown_at, warning = output.console(), time.monotonic(), -float("inf"), None
    live = Live(console=screen, auto_refresh=False, transient=True) if screen.is_terminal else None
    with live or contextlib.nullcontext():
        while not _is_over(found := status_of(name), time.monotonic() - began):
            if (news := found["reason"] or found.get("warning")) != warning and (warning := news):
                screen.print(Text(as_text(news)))
            if live:
                live.update(Text(_progress(found)), refresh=True)
            elif time.monotonic() - shown_at >= _BETWEEN_LINES:
                shown_at = time.monotonic()
                click.echo(_progress(found))
            time.sleep(_BETWEEN_LOOKS)
    click.echo(_counts(found))
    problems = list(found.get("errors", ()))
    if _is_busy(found) or "done" not in found:
        problems += [f"{name} is {found['state']}, and not done. {found['reason']}".strip()]
        problems += [f"To go on: {how}"] if (how := _how_to_go_on(name, found)) else []
    if problems:
        raise JobqueueError("\n".join(problems))


def _is_busy(found: dict[str, Any]) -> bool:
    return bool(found.get("running") or found.get("waiting"))


def _is_over(found: dict[str, Any], waited: float) -> bool:
    if found["state"] in ("resting", "ended"):
        return True
    if found["state"] == "running":  # Its last results may not have been saved yet.
        is_still = not (_is_busy(found) or found.get("has_work"))
    else:
        is_still = not found.get("is_busy")
    return found["state"] in ("running", "stopped") and is_still and waited >= _ON_THEIR_WAY


def _counts(found: dict[str, Any]) -> str:
    return ", ".join(f"{found.get(name, 0):,} {name}" for name in _COUNTS)


def _progress(found: dict[str, Any]) -> str:
    left = found.get("seconds_left")
    return _counts(found) + (f"; about {text.duration(left)} left" if left else "")


def _how_to_go_on(name: str, found: dict[str, Any]) -> str:
    if found["state"] not in ("resting", "stopped") or not _is_busy(found):
        return ""
    if found.get("is_spent"):
        return f"Raise its budget: jobqueue budget {shlex.quote(name)} CORE_HOURS"
    if found.get("stopped"):
        return "Fix the cause, and repeat the call that started it. Its options may change."
    return f"jobqueue resume {shlex.quote(name)}"
