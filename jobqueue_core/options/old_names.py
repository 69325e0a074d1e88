"""dask-jobqueue's ways of saying things, translated before anything else sees them."""

from __future__ import annotations

import dataclasses
import re
import sys
import traceback
import warnings
from collections.abc import Mapping

from jobqueue_core.errors import ConfigError, abbreviated
from jobqueue_core.options.schema import ScriptOptions
from jobqueue_core.options.settings import Settings
from jobqueue_core.options.sources import Given, Layer

RENAMED = {
    "extra": "worker_extra_args",
    "env_extra": "job_script_prologue",
    "job_extra": "job_extra_directives",
    "header_skip": "job_directives_skip",
}
_WORKER_COUNT = r"(?<!\S)--n(?:workers|procs)[\s=]+([0-9]+)(?!\S)"
_WORKER_NAME = r"""(?<!\S)--name[\s=]+(?:"[^"]*"|'[^']*'|\$\([^)]*\)|\S)+"""


def translate(values: Layer, *, from_config: bool, key_value_directives: bool) -> dict[str, Given]:
    values = dict(values)
    if (job_cls := values.pop("job_cls", None)) and job_cls.value is not None:
        raise ConfigError("job_cls is only for classes such as SLURMCluster. Pass submit_command=.")
    if from_config and "name" in values:  # As a keyword, it names the cluster.
        _rename(values, "name", "job_name")
    for old, new in RENAMED.items():
        if old in values and (given := _rename(values, old, new)).value is not None:
            where = f" (from {given.origin})" if given.origin else ""
            warnings.warn(f"{old}{where} is now called {new}.", FutureWarning, _level_of_caller())
    if directives := values.get("job_extra_directives"):
        lines = _directive_lines(directives.value, key_value=key_value_directives)
        values["job_extra_directives"] = Given(lines, directives.origin)
    if "memory" in values and re.fullmatch(r"0+(\.0*)? *[A-Za-z]*", _text(values["memory"].value)):
        values["memory"] = Given(None, values["memory"].origin)  # To Dask, zero is no limit.
    if "silence_logs" in values and values["silence_logs"].value is True:
        values["silence_logs"] = Given("error", values["silence_logs"].origin)
    _take_worker_flags(values)
    if "shebang" in values and "condor_submit" in str(values["shebang"].value):
        del values["shebang"]  # That was the first line of a description, not of a script.
    return values


def replace_foreign_shell(settings: Settings) -> Settings:
    """With no prologue or epilogue, a script for csh held nothing that needed csh."""
    if settings.script.is_posix:
        return settings
    script = dataclasses.replace(settings.script, shebang=ScriptOptions.shebang)
    _warn(
        f"Ignoring shebang={settings.script.shebang!r}: the job script needs sh, so bash runs it."
    )
    return dataclasses.replace(settings, script=script)


def hoist_directives(settings: Settings, prefix: str) -> Settings:
    """Directives in the prologue used to work, because it came straight after the header."""
    lines = "\n".join(settings.script.job_script_prologue).split("\n")
    directives = [line for line in lines if prefix and line.startswith(f"{prefix} ")]
    if not directives:
        return settings
    everything = (*settings.job.job_extra_directives, *directives)
    rest = tuple(line for line in lines if line not in directives)
    return dataclasses.replace(
        settings,
        job=dataclasses.replace(settings.job, job_extra_directives=everything),
        script=dataclasses.replace(settings.script, job_script_prologue=rest),  # type: ignore[arg-type]
    )


def _directive_lines(value: object, *, key_value: bool) -> object:
    if isinstance(value, Mapping) and key_value:
        return [
            key if each is None and "=" in str(key) else f"{key} = {each}"
            for key, each in value.items()
        ]
    if not isinstance(value, list | tuple):
        return value
    lines = []
    for item in value:
        # One item could hold several directives, if the later ones had their prefix.
        lines += re.split(r"\s*\n\s*(?=#|$)", item) if isinstance(item, str) else [item]
    return lines


def _take_worker_flags(values: dict[str, Given]) -> None:
    """Two flags that overruled dask-jobqueue's own. We must know the workers' count and names."""
    given = values.get("worker_extra_args")
    items = [given.value] if given and isinstance(given.value, str) else given and given.value
    if not given or not isinstance(items, list | tuple):
        return
    words = " ".join(_text(item) for item in items)
    rest = words
    if count := re.search(_WORKER_COUNT, words):
        _warn(f"Taking {count[0]!r} in worker_extra_args as processes={count[1]}.")
        values["processes"] = Given(count[1], given.origin)
        rest = re.sub(_WORKER_COUNT, "", rest)
    if name := re.search(_WORKER_NAME, words):
        _warn(f"Ignoring {name[0]!r} in worker_extra_args: a worker's name ties it to its job.")
        rest = re.sub(_WORKER_NAME, "", rest)
    if rest != words:
        values["worker_extra_args"] = Given([rest.strip()], given.origin)


def _text(value: object) -> str:
    if value is None:
        return ""
    return abbreviated(value) if isinstance(value, int) else str(value)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def _rename(values: dict[str, Given], old: str, new: str) -> Given:
    given = values.pop(old)
    if given.value is not None and not (new in values and values[new].value):
        values[new] = given
    return given


def _level_of_caller() -> int:
    """The stack level of the user's line that made the cluster."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    is_ours = [module.startswith(("jobqueue_", "functools")) for module in modules]
    return is_ours.index(False) + 1 if False in is_ours else 1
