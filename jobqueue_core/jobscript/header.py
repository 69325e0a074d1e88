"""A job's directives: the plugin's, less those skipped or replaced, and then the user's."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from jobqueue_core.errors import ConfigError
from jobqueue_core.model import JobSpec, Syntax
from jobqueue_core.options.schema import JobOptions
from jobqueue_core.options.units import parse_walltime
from jobqueue_core.plugins.chain import Plugins


def settings_in(lines: Sequence[str], syntax: Syntax | None) -> dict[str, str]:
    """What these directives set, with the values unquoted."""
    found = {}
    for line in lines:
        # What stands in quotes is a value, even if it looks like a flag.
        words = re.sub(r"\"[^\"]*\"|'[^']*'", lambda quoted: quoted[0].replace(" ", "\0"), line)
        words = re.sub(r"\s#.*", "", words)
        for setting, pattern in syntax.settings.items() if syntax else ():
            if match := re.search(pattern, words):
                value = match[1] if match.re.groups else None
                found[setting] = (value or "").strip("\"'").replace("\0", " ")
    return found


def walltime_in(settings: Mapping[str, str], syntax: Syntax) -> timedelta | None:
    """None for no limit, or for one that cannot be read."""
    try:
        return parse_walltime(settings["walltime"], syntax.bare_walltimes)
    except (KeyError, ValueError):
        return None


def as_job_fields(job: JobSpec, syntax: Syntax | None) -> dict[str, Any]:
    """What the user's directives set, as values for the fields of a `JobSpec`."""
    own = job.user_settings
    fields: dict[str, Any] = {n: own[n] for n in ("queue", "project", "account") if n in own}
    if syntax and "walltime" in own:
        fields["walltime"] = walltime_in(own, syntax)
    counts = {
        name: int(own[name])
        for name in ("nodes", "cores", "tasks")
        if own.get(name, "").isdecimal() and int(own[name])
    }
    if "nodes" in counts:
        fields["nodes"] = counts["nodes"]
    if "cores" in counts or "tasks" in counts:
        tasks_per_node = math.ceil(counts.get("tasks", 1) / counts.get("nodes", job.nodes))
        fields["cores"] = counts.get("cores", job.cores) * tasks_per_node
    return fields


def users_directives(options: JobOptions, prefix: str) -> list[str]:
    """Each with the prefix, whether or not the user typed it."""
    lines = (line.strip() for line in options.job_extra_directives)
    return [line if line.startswith("#") else f"{prefix} {line}".lstrip() for line in lines if line]


def compose(
    plugins: Plugins, job: JobSpec, options: JobOptions, syntax: Syntax | None
) -> list[str]:
    generated = plugins.require("build_header", job=job)
    prefix = syntax.prefix if syntax else _prefix_of(generated, options)
    own = users_directives(options, prefix)
    replaced = settings_in(own, syntax).keys()
    lines = [
        line
        for line in generated
        if not any(text in line for text in options.job_directives_skip)
        and not settings_in([line], syntax).keys() & replaced
    ]
    lines += own
    for editor in plugins.each("edit_header"):
        edited = editor.call(job=job, lines=list(lines))
        if edited is not None:
            lines = list(edited)
    return lines


def _prefix_of(generated: Sequence[str], options: JobOptions) -> str:
    for line in generated:
        if line.startswith("#"):
            return line.split()[0]
    if any(not line.lstrip().startswith("#") for line in options.job_extra_directives):
        raise ConfigError(
            "This scheduler has no directives of its own, so each of job_extra_directives "
            "must be a whole line that starts with '#'."
        )
    return ""
