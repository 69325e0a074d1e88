"""dask-jobqueue's ways of saying things, translated before anything else sees them."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping

from jobqueue_core.errors import ConfigError
from jobqueue_core.options.settings import Settings
from jobqueue_core.options.sources import Given, Layer

RENAMED = {
    "extra": "worker_extra_args",
    "env_extra": "job_script_prologue",
    "job_extra": "job_extra_directives",
    "header_skip": "job_directives_skip",
}
NO_JOB_CLASS = (
    "job_cls is not supported, because there is no Job class to subclass. A plugin replaces it: "
    "see docs/migration.md. To change a command, pass submit_command= or cancel_command=."
)


def translate(values: Layer, *, from_config: bool, key_value_directives: bool) -> dict[str, Given]:
    values = dict(values)
    if (job_cls := values.pop("job_cls", None)) and job_cls.value is not None:
        raise ConfigError(NO_JOB_CLASS)
    if from_config and "name" in values:  # As a keyword, it names the cluster.
        _rename(values, "name", "job_name")
    for old, new in RENAMED.items():
        if old in values and (given := _rename(values, old, new)).value is not None:
            where = f" (from {given.origin})" if given.origin else ""
            warnings.warn(f"{old}{where} is now called {new}.", FutureWarning, stacklevel=2)
    directives = values.get("job_extra_directives")
    if directives and isinstance(directives.value, Mapping) and key_value_directives:
        lines = [f"{key} = {value}" for key, value in directives.value.items()]
        values["job_extra_directives"] = Given(lines, directives.origin)
    if "shebang" in values and "condor_submit" in str(values["shebang"].value):
        del values["shebang"]  # That was the first line of a description, not of a script.
    return values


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


def _rename(values: dict[str, Given], old: str, new: str) -> Given:
    given = values.pop(old)
    if given.value is not None and not (new in values and values[new].value):
        values[new] = given
    return given
