"""The base of the classes that stand in for dask-jobqueue's."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, ClassVar

from jobqueue_core.cluster import JobqueueCluster, PoolNames, handle_if_detached
from jobqueue_core.errors import PluginError
from jobqueue_core.model import JobRecord
from jobqueue_core.options.old_names import NO_JOB_CLASS
from jobqueue_core.plugins.chain import Plugins


def describe(class_name: str, scheduler: str) -> str:
    """A docstring with every option, for ``help()``."""
    summary = f"``{class_name}(...)`` is the same as ``make_cluster({scheduler!r}, ...)``."
    lines = [summary, "", "Parameters", "----------"]
    with contextlib.suppress(PluginError):  # Making a cluster will say what is wrong.
        for field in Plugins(scheduler).schema().fields.values():
            lines += [f"{field.name} : optional", f"    {field.help}"]
    return "\n".join(lines)


class _NoJobClass:
    """Tells a program that reads ``job_cls`` what to use instead."""

    def __get__(self, instance: object, owner: type) -> None:
        raise AttributeError(NO_JOB_CLASS)


class NamedCluster(JobqueueCluster):
    """A cluster of one scheduler, with the attributes that dask-jobqueue's classes have."""

    scheduler_name: ClassVar[str]
    config_name: ClassVar[str | None] = None
    job_cls = _NoJobClass()

    def __init__(
        self, n_workers: int | None = None, job_cls: type | None = None, **options: Any
    ) -> None:
        job_cls = job_cls or getattr(self, "job_cls", None)  # A subclass may have set one.
        options["config_name"] = options.get("config_name") or self.config_name
        super().__init__(self.scheduler_name, n_workers=n_workers, job_cls=job_cls, **options)

    def __new__(cls, *args: Any, **options: Any) -> Any:
        """A detached cluster's handle takes its place, unless that would skip a subclass's code."""
        if cls.__init__ is NamedCluster.__init__ and len(args) <= 1:
            options["config_name"] = options.get("config_name") or cls.config_name
            options |= dict(zip(["n_workers"], args, strict=False))
            if handle := handle_if_detached(cls.scheduler_name, options):
                return handle
        return super().__new__(cls)

    functools.update_wrapper(__new__, __init__, assigned=())  # For the signature in help().

    def scale(
        self,
        n: int | None = None,
        jobs: int | None = None,
        memory: str | int | None = None,
        cores: int | None = None,
        *,
        pool: PoolNames = None,
    ) -> Any:
        """As `JobqueueCluster.scale`, but no amount at all means zero, as in dask-jobqueue."""
        if n is None and jobs is None and memory is None and cores is None:
            jobs = 0
        return super().scale(n, jobs, memory, cores, pool=pool)

    def scale_up(
        self, n: int = 0, memory: str | int | None = None, cores: int | None = None
    ) -> Any:
        """Ask for ``n`` jobs in all. That is what the name meant, although it says "up"."""
        return self.scale(jobs=n, memory=memory, cores=cores)

    @property
    def job_name(self) -> str:
        return self._pools[0].template.job().name

    @property
    def workers(self) -> dict[str, JobRecord]:
        """The live jobs by id, which is what dask-jobqueue kept under this name."""
        return {job.id: job for job in self.jobs if not job.state.ended}
