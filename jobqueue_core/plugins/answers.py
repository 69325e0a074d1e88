"""What each hook may answer. A wrong answer is caught here, while its plugin can still be named."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from jobqueue_core.errors import PluginError
from jobqueue_core.model import (
    Command,
    Failure,
    Interruption,
    JobSpec,
    JobState,
    Status,
    Syntax,
    Variables,
    without_secrets,
)

STATUS_TIMES = ("expected_start", "started_at", "ended_at", "deadline")


class WrongAnswerError(PluginError):
    """A hook gave something that it never may, so trying again will not help."""


def check_command(command: object) -> None:
    _require(command, Command, "a Command")
    assert isinstance(command, Command)
    if not isinstance(command.secrets, list | tuple) or not all(
        isinstance(secret, str) for secret in command.secrets
    ):
        raise WrongAnswerError("its Command.secrets is not a list of texts")
    argv = command.argv
    if isinstance(argv, str) or not len(argv) or any("\0" in str(word) for word in argv):
        shown = without_secrets(repr(argv), command.secrets)
        raise WrongAnswerError(f"its Command has argv={shown}, which is not a list of words")
    _require(command.stdin, Path | str | None, "a Path or text, as Command.stdin")
    _require(command.env, Mapping, "a mapping, as Command.env")
    for name, value in command.env.items():
        _require(name, str, "text, as a name in Command.env")
        _require(value, str | bytes | os.PathLike | None, f"text or None, as Command.env[{name!r}]")
    for pattern in command.keep_env:
        _require(pattern, str, "text, in Command.keep_env")
    _require(command.stop_on, str, "text, as Command.stop_on")


def _check_commands(answer: object) -> None:
    for command in answer if isinstance(answer, list | tuple) else [answer]:
        check_command(command)


def _check_lines(answer: Any) -> None:
    _require(answer, list | tuple, "a list of lines")
    for line in answer:
        if not isinstance(line, str) or "\n" in line or "\r" in line:
            raise WrongAnswerError(f"it gave the directive {line!r}, which is not one line of text")


def _check_statuses(answer: Any) -> None:
    _require(answer, Mapping, "a mapping from each id to a Status")
    for status in answer.values():
        _require(status, Status, "a Status")
        _require(status.state, JobState, "a JobState, as Status.state")
        _require(status.reason, str | None, "text, as Status.reason")
        for name in ("exit_code", "cores", "gpus"):
            _require(getattr(status, name), int | None, f"a number, as Status.{name}")
        _require(status.node, str | None, "text, as Status.node")
        for name in STATUS_TIMES:
            _require(getattr(status, name), datetime | None, f"a datetime, as Status.{name}")
        _require(
            status.interruption, Interruption | None, "an Interruption, as Status.interruption"
        )


def _require(answer: object, kind: Any, words: str) -> None:
    if not isinstance(answer, kind):
        raise WrongAnswerError(f"it gave {answer!r:.200}, not {words}")


def _of_type(kind: Any, words: str) -> Callable[[object], None]:
    return lambda answer: _require(answer, kind, words)


# None is never checked: it is how a hook defers.
CHECKS: dict[str, Callable[[Any], None]] = {
    "build_header": _check_lines,
    "submit_command": check_command,
    "parse_job_id": _of_type(str | list | tuple, "an id or a list of ids"),
    "cancel": _check_commands,
    "query_status": _check_statuses,
    "query_history": _check_statuses,
    "find_submission": _of_type(list | tuple, "a list of ids"),
    "list_nodes": _of_type(list | tuple, "a list of names"),
    "classify_failure": _of_type(Failure, "a Failure"),
    "job_variables": _of_type(Variables, "a Variables"),
    "name_array_elements": _of_type(str, "text"),
    "build_launcher": _of_type(str, "text"),
    "directive_syntax": _of_type(Syntax, "a Syntax"),
    "adjust_job": _of_type(JobSpec, "a JobSpec"),
    "edit_header": _check_lines,
    "declare_options": _of_type(type, "a dataclass"),
    "inspect_site": _of_type(Mapping, "a mapping"),
    "detect": _of_type(object, "True or False"),
    "omit_hooks": _of_type(list | tuple | set, "a list of hook names"),
}
