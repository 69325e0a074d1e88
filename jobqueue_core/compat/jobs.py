"""dask-jobqueue's ``Job`` classes. What they only set is taken as options. Methods need hooks."""

from __future__ import annotations

import functools
import sys
from typing import Any

from jobqueue_core.errors import ConfigError

_OPTIONS = ("submit_command", "cancel_command", "config_name")
# By scheduler: the start of its classes' names, and what dask-jobqueue has for the commands.
_STOCK = {
    "slurm": ("SLURM", "sbatch", "scancel"),
    "pbs": ("PBS", "qsub", "qdel"),
    "moab": ("Moab", "msub", "canceljob"),
    "lsf": ("LSF", "bsub", "bkill"),
    "sge": ("SGE", "qsub", "qdel"),
    "oar": ("OAR", "oarsub", "oardel"),
    "htcondor": ("HTCondor", "condor_submit", "condor_rm"),
    "local": ("Local", None, None),
}
_HOOKS = {
    "__init__": "adjust_job or edit_header",
    "job_script": "edit_header, or job_script_prologue=",
    "_submit_job": "submit_command",
    "_call": "submit_command",
    "start": "submit_command",
    "_job_id_from_submit_output": "parse_job_id",
    "job_id_regexp": "parse_job_id",
    "close": "cancel",
    "_close_job": "cancel",
}
_OF_EVERY_CLASS = {"__module__", "__doc__", "__dict__", "__weakref__", "__annotations__"}
_OF_EVERY_CLASS |= {"__abstractmethods__", "_abc_impl", "__firstlineno__", "__static_attributes__"}


class Job:
    """Lets a program subclass the Job classes, or set their commands."""

    submit_command: str | None = None
    cancel_command: str | None = None
    config_name: str | None = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise ConfigError("A Job cannot be made by itself. Make a cluster, and call job_script().")


@functools.cache
def job_class(scheduler: str) -> type[Job]:
    stem, *commands = _STOCK.get(scheduler, (scheduler, None, None))
    members = dict(zip(_OPTIONS, (*commands, scheduler), strict=True))
    return type(f"{stem}Job", (Job,), members | {"__module__": __name__})


def scheduler_of(job_cls: object) -> str | None:
    names = {each.__name__ for each in getattr(job_cls, "__mro__", ())}
    return next(
        (name for name, (stem, *_) in reversed(_STOCK.items()) if f"{stem}Job" in names), None
    )


def options_of(job_cls: Any, scheduler: str) -> dict[str, Any]:
    """Those that differ from the stock class's. It may be ours, or dask-jobqueue's own."""
    if not isinstance(job_cls, type):
        raise ConfigError(f"job_cls={job_cls!r} is not a class.")
    stem, *commands = _STOCK.get(scheduler, (scheduler, None, None))
    stock = dict(zip(_OPTIONS, (*commands, scheduler), strict=True))
    for each in job_cls.__mro__[:-1]:
        if each is not Job and not each.__module__.startswith(
            ("dask_jobqueue", "distributed", "abc")
        ):
            _refuse_methods(each)
    theirs = getattr(sys.modules.get(f"dask_jobqueue.{scheduler}"), f"{stem}Job", None)
    given = (
        (name, getattr(each, name, None))
        for each in ([theirs] if job_cls is job_class(scheduler) else []) + [job_cls]
        for name in _OPTIONS
    )
    return {name: value for name, value in given if value and value != stock[name]}


def _refuse_methods(job_cls: type) -> None:
    for name in sorted(vars(job_cls).keys() - _OF_EVERY_CLASS - set(_OPTIONS)):
        hook = f"the hook {_HOOKS[name]}" if name in _HOOKS else "a hook, or with an option"
        raise ConfigError(
            f"{job_cls.__name__} defines {name}, but of a Job class only {', '.join(_OPTIONS)} "
            f"are used. A plugin replaces it with {hook}: see docs/plugins.md."
        )
