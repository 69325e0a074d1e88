"""Has the doctor's job report on the user's prologue, and reads that report from its log."""

from __future__ import annotations

import re
from collections.abc import Callable

from jobqueue_core.batch.request import JobRequest
from jobqueue_core.errors import JobqueueError
from jobqueue_core.model import Command

_MARK = "jobqueue prologue:"
_LINES_SHOWN = 5
_FIND_PYTHON = "$(command -v python || command -v python3 || :)"
# It passes the status on, since the user's next line may read it.
_NOTE_STATUS = f'jq_ran() {{ printf \'\\n{_MARK} %s gave %s\\n\' "$1" "$2"; return "$2"; }}'
_NOTE_ACTIVATED_PYTHON = f"""\
jq_python_after={_FIND_PYTHON}
if [ -n "$jq_python_after" ] && [ "$jq_python_after" != "$jq_python_before" ]; then
    echo "{_MARK} python $jq_python_after"
    "$jq_python_after" -c 'import os, sys
print("{_MARK} prefix " + os.path.realpath(sys.prefix))' || :
fi"""
_RAN = re.compile(rf"(?m)^{_MARK} (\d+) gave (\d+)$")
# As in `[ -f file ] && . file`, whose status is an answer and not a failure.
_CONDITION = re.compile(r"\s*(\[\[? |test |command -v )")


class Prologue:
    """The prologue as whole shell commands. One of several lines counts by its last exit code."""

    def __init__(self, request: JobRequest) -> None:
        script = request.settings.script

        def is_whole(text: str) -> bool:
            # The braces make an open here-document, or a continued line, an error as well.
            check = Command([script.shell, "-n"], stdin=f"{{\n{text}\n}}\n")
            return request.run(check).returncode == 0

        self.commands = _split("\n".join(script.job_script_prologue), is_whole)

    def reporting(self) -> list[str]:
        """Lines that do the same, and leave a report in the log."""
        if not self.commands:
            return []
        lines = [_NOTE_STATUS, f"jq_python_before={_FIND_PYTHON}"]
        for number, command in enumerate(self.commands):
            lines += [command, f"jq_ran {number} $? && :"]  # The list is safe from `set -e`.
        return [*lines, _NOTE_ACTIVATED_PYTHON]

    def failures(self, log: str) -> str:
        """Each command that failed, with the end of what it printed, or nothing."""
        found, since = {}, 0
        for ran in _RAN.finditer(log):
            command, status = self.commands[int(ran[1])], int(ran[2])
            output, since = log[since : ran.start()].strip().splitlines(), ran.end()
            if status and not (status == 1 and _CONDITION.match(command)):
                lines = [f"The prologue's `{command}` failed with exit code {status}."]
                found[command] = "\n    ".join([*lines, *output[-_LINES_SHOWN:]])
        return "\n".join(found.values())

    def unfinished(self, log: str) -> str:
        """Names the command that has ended the job or still runs, if one has."""
        done = max((int(number) + 1 for number, _ in _RAN.findall(log)), default=0)
        if done >= len(self.commands):
            return ""
        return f"The prologue did not get past `{self.commands[done]}`."

    def check(self, log: str, python: str, prefixes: list[str]) -> str:
        """``python`` runs the workers. ``prefixes`` are its environment, and the base of that."""
        if failures := self.failures(log):
            raise JobqueueError(f"{failures}\nFix that, or if it does no harm, add `|| true`.")
        noted = dict(re.findall(rf"(?m)^{_MARK} (python|prefix) (.*)$", log))
        if "prefix" in noted and noted["prefix"] not in prefixes:
            raise JobqueueError(
                f"The prologue activates {noted['python']}, but the workers ignore it and run "
                f"{python}. To use it, set --python {noted['python'].rpartition('/')[2]}."
            )
        return "every line succeeded"


def without_report(text: str) -> str:
    return re.sub(rf"(?m)(^ *\n)?^ *{_MARK} .*\n?", "", text).rstrip()


def _split(text: str, is_whole: Callable[[str], bool]) -> list[str]:
    commands: list[str] = []
    lines: list[str] = []
    for line in text.split("\n"):
        if lines or (line.strip() and not line.lstrip().startswith("#")):
            lines.append(line)
            if is_whole("\n".join(lines)):
                commands.append("\n".join(lines))
                lines = []
    if lines:  # The job's shell will say what is wrong with them.
        commands.append("\n".join(lines))
    return commands
