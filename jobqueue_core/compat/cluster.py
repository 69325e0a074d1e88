"""The base of the classes that stand in for dask-jobqueue's."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, ClassVar

from jobqueue_core.cluster import JobqueueCluster, PoolNames, handle_if_detached
from jobqueue_core.compat.jobs import job_class, options_of, scheduler_of
from jobqueue_core.errors import ConfigError, PluginError
from jobqueue_core.model import JobRecord
from jobqueue_core.plugins.chain import Plugins


def describe(class_name: str, scheduler: str) -> str:
    """A docstring with every option, for ``help()``."""
    summary = f"``{class_name}(...)`` is the same as ``make_cluster({scheduler!r}, ...)``."
    lines = [summary, "", "Parameters", "----------"]
    with contextlib.suppress(PluginError):  # Making a cluster will say what is wrong.
        for field in Plugins(scheduler).schema().fields.values():
            lines += [f"{field.name} : optional", f"    {field.help}"]
    return "\n".join(lines)


class _JobClass:
    """The stock class of a cluster's scheduler, unless a subclass sets another."""

    def __get__(self, instance: object, owner: Any) -> type | None:
        return job_class(owner.scheduler_name) if owner.scheduler_name else None


class NamedCluster(JobqueueCluster):
    """A cluster of one scheduler, with the attributes that dask-jobqueue's classes have."""

    scheduler_name: ClassVar[str] = ""
    config_name: ClassVar[str | None] = None
    job_cls: Any = _JobClass()

    def __init__(
        self, n_workers: int | None = None, job_cls: type | None = None, *more: Any, **options: Any
    ) -> None:
        scheduler, options = self._as_options(n_workers, job_cls, *more, **options)
        super().__init__(scheduler, **options)

    def __new__(cls, *args: Any, **options: Any) -> Any:
        """A detached cluster's handle takes its place, unless that would skip a subclass's code."""
        is_plain = cls.__init__ is NamedCluster.__init__
        handle = handle_if_detached(*cls._as_options(*args, **options)) if is_plain else None
        return handle or super().__new__(cls)

    @classmethod
    def _as_options(
        cls, n_workers: int | None = None, job_cls: type | None = None, *more: Any, **options: Any
    ) -> tuple[str, dict[str, Any]]:
        if more:
            words = "takes only n_workers and job_cls by position. Name its other arguments."
            raise ConfigError(f"{cls.__name__} {words}")
        job_cls = job_cls or cls.job_cls
        if not (scheduler := cls.scheduler_name or scheduler_of(job_cls)):
            raise ConfigError(
                f"{cls.__name__} names no scheduler. Use a class such as SLURMCluster, or "
                "make_cluster(). For a scheduler of your own, write a plugin: see docs/tutorial.md."
            )
        set_in_classes = options_of(job_cls, scheduler)
        if cls.config_name:
            set_in_classes["config_name"] = cls.config_name
        unset = {name: value for name, value in set_in_classes.items() if not options.get(name)}
        return scheduler, {"n_workers": n_workers, **options, **unset}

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
        """The live jobs by id. Each record has the names of that job's workers."""
        return {job.id: job for job in self.jobs if not job.state.ended}
