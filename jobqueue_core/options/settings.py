"""Merges layers of values into checked settings."""

from __future__ import annotations

import dataclasses
import difflib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

from jobqueue_core.errors import ConfigError, abbreviated
from jobqueue_core.options import schema
from jobqueue_core.options.fields import Field, convert, fields_of
from jobqueue_core.options.sources import Given, Layer

_Group = TypeVar("_Group")

_DEFAULT = "the defaults"

# Words from other tools that are too far from ours for a guess by spelling.
_SYNONYMS = {
    "partition": "queue",
    "time": "walltime",
    "mem": "memory",
    "memory_limit": "memory",
    "cpus": "cores",
    "ncpus": "cores",
    "threads": "threads_per_worker",
    "nthreads": "threads_per_worker",
    "nworkers": "processes",
    "prologue": "job_script_prologue",
    "epilogue": "job_script_epilogue",
    "host": "scheduler_host",
    "port": "scheduler_port",
    "scheduler_kwargs": "scheduler_options",
    "cpus_per_task": "cores",
    "gpu": "gpus",
    "ngpus": "gpus",
    "gpu_type": "gpus",
    "workers": "n_workers",
    "conda_env": "job_script_prologue",
    "modules": "job_script_prologue",
}
# How alike a misspelling is. Less, and "priority" would be answered with "project".
CLOSE = 0.82


@dataclass(frozen=True)
class Settings:
    """Every option of one pool, checked."""

    job: schema.JobOptions
    script: schema.ScriptOptions
    worker: schema.WorkerOptions
    commands: schema.CommandOptions
    lifetime: schema.LifetimeOptions
    cluster: schema.ClusterOptions
    declared: SimpleNamespace
    """The options that plugins declared. Hooks see it as ``job.options``."""
    origins: Mapping[str, Given]
    """Every option as it was given, and by whom."""

    def is_default(self, name: str) -> bool:
        """Whether the value is the core's default or a plugin's."""
        return self.origins[name].origin.startswith(_DEFAULT)

    def is_core_default(self, name: str) -> bool:
        return self.origins[name].origin == _DEFAULT


class Schema:
    """The core's options together with those of one chain of plugins."""

    def __init__(self, declared: Sequence[type] = (), bare_walltimes: Sequence[str] = ()) -> None:
        self._declared = declared
        self._bare_walltimes = bare_walltimes
        self.fields: dict[str, Field] = {f.name: f for g in schema.GROUPS for f in fields_of(g)}
        self._defaults = {name: Given(f.default, _DEFAULT) for name, f in self.fields.items()}
        for options in declared:
            origin = f"{_DEFAULT} of {options.__module__.partition('.')[0]}"
            for field in fields_of(options):
                self._defaults[field.name] = Given(field.default, origin)
                self.fields.setdefault(field.name, field)  # The first type and help hold.

    def declared_defaults(self) -> SimpleNamespace:
        """The plugins' options, unchecked, for asking them what they can do."""
        names = (field.name for group in self._declared for field in dataclasses.fields(group))
        return SimpleNamespace(**{name: self._defaults[name].value for name in names})

    def default_of(self, name: str) -> Given:
        return self._defaults[name]

    def refuse_unknown(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.fields:
                raise ConfigError(f"Unknown option {name!r}.{self.hint(name)}")

    def warn_of_unknown(self, values: Layer) -> None:
        for name, given in values.items():
            if name not in self.fields and given.value is not None:
                message = f"Ignoring the unknown option {name!r} from {given.origin}."
                warnings.warn(message + self.hint(name), stacklevel=2)

    def hint(self, name: str, spell: Callable[[str], str] = str) -> str:
        """What to write in place of an unknown option. ``spell`` makes a flag of a name."""
        meant = _SYNONYMS.get(name, name).lower()
        close = difflib.get_close_matches(meant, self.fields, n=1, cutoff=CLOSE)
        if close:
            return f" Did you mean {spell(close[0])!r}?"
        return f" The batch scheduler's own flags go in {spell('job_extra_directives')}."

    def resolve(self, layers: Sequence[Layer], detected: Layer) -> Settings:
        """Later layers win. None or empty text goes back to what was detected, or the default.

        A walltime of None is the exception: some queues take no time limit, and this says so.
        """
        given = {name: each for values in layers for name, each in values.items()}
        chosen = {}
        for name, default in self._defaults.items():
            is_set = name in given and given[name].value is not None and given[name].value != ""
            chosen[name] = given[name] if is_set else detected.get(name, default)
        if "walltime" in given and given["walltime"].value is None:
            chosen["walltime"] = given["walltime"]
        checked = {name: self.check(name, given) for name, given in chosen.items()}
        declared: dict[str, Any] = {}
        for options in self._declared:
            built: object = _build(options, checked)
            declared |= {
                each.name: getattr(built, each.name) for each in dataclasses.fields(options)
            }
        return Settings(
            job=_build(schema.JobOptions, checked),
            script=_build(schema.ScriptOptions, checked),
            worker=_build(schema.WorkerOptions, checked),
            commands=_build(schema.CommandOptions, checked),
            lifetime=_build(schema.LifetimeOptions, checked),
            cluster=_build(schema.ClusterOptions, checked),
            declared=SimpleNamespace(**declared),
            origins=chosen,
        )

    def check(self, name: str, given: Given) -> Any:
        """One option's value, converted to its type."""
        if given.value is dataclasses.MISSING:
            raise ConfigError(f"The option {name!r} is required. {self.fields[name].help}".strip())
        if given.value is None:
            return None
        try:
            return convert(given.value, self.fields[name].type, self._bare_walltimes)
        except ValueError as problem:
            where = f" (from {given.origin})" if given.origin else ""
            shown = abbreviated(given.value)
            raise ConfigError(f"Cannot use {name}={shown}{where}: {problem}.") from None


def _build(group: type[_Group], values: Mapping[str, Any]) -> _Group:
    """A field that has no value keeps its default."""
    names = [field.name for field in dataclasses.fields(group) if field.init]  # type: ignore[arg-type]
    try:
        return group(**{name: values[name] for name in names if name in values})
    except ValueError as problem:
        raise ConfigError(str(problem)) from None
