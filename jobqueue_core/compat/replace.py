"""Stands in for the package ``dask_jobqueue``, for libraries that import it themselves."""

from __future__ import annotations

import enum
import functools
import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from jobqueue_core.compat.classes import cluster_classes
from jobqueue_core.compat.jobs import Job, job_class
from jobqueue_core.errors import ConfigError

_PACKAGE = "dask_jobqueue"
_VERSION = "0.9.0"  # The release whose interface this is.
# Each module, which is named after its scheduler: the start of its classes' names, and our package.
_MODULES = {
    "slurm": ("SLURM", "jobqueue_slurm"),
    "pbs": ("PBS", "jobqueue_pbs"),
    "moab": ("Moab", "jobqueue_pbs"),
    "lsf": ("LSF", "jobqueue_lsf"),
    "sge": ("SGE", "jobqueue_sge"),
    "oar": ("OAR", "jobqueue_oar"),
    "htcondor": ("HTCondor", "jobqueue_htcondor"),
    "local": ("Local", None),
}


def replace_dask_jobqueue() -> None:
    """Make ``import dask_jobqueue`` give our classes, in this process and from now on.

    Call it before importing a library that is built on dask-jobqueue, which need not be installed.
    """
    from jobqueue_core.compat.defaults import add_config_defaults

    modules = _modules()
    if sys.modules.get(_PACKAGE) not in (None, modules[_PACKAGE]):
        warnings.warn(
            "dask_jobqueue is already imported, and whoever imported it keeps its classes. "
            "Call replace_dask_jobqueue() before importing them.",
            stacklevel=2,
        )
    for name in [name for name in sys.modules if name.startswith(f"{_PACKAGE}.")]:
        del sys.modules[name]
    sys.modules.update(modules)
    add_config_defaults()


class BaseRunner:
    """Lets a library import it."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise ConfigError("Only SLURMRunner exists. Inside a job, pass in_allocation=True instead.")


@functools.cache
def _modules() -> dict[str, ModuleType]:
    from jobqueue_core.compat.cluster import NamedCluster
    from jobqueue_core.compat.defaults import add_config_defaults

    contents: dict[str, dict[str, Any]] = {
        "core": {"JobQueueCluster": NamedCluster, "Job": Job},
        "runner": {"BaseRunner": BaseRunner, "Role": enum.Enum("Role", "worker scheduler client")},
        "config": {"reconfigure": add_config_defaults},
    }
    exported: dict[str, Any] = {"JobQueueCluster": NamedCluster}
    for scheduler, (stem, package) in _MODULES.items():
        name = f"{stem}Cluster"
        if package and importlib.util.find_spec(package):
            plugin = importlib.import_module(package)
            classes = {each: getattr(plugin, each) for each in plugin.__all__}
        else:  # A library may import them all. Making one says which plugin to install.
            classes = {name: cluster_classes(f"{_PACKAGE}.{scheduler}", **{name: scheduler})(name)}
        contents[scheduler] = classes | {f"{stem}Job": job_class(scheduler)}
        if package:
            exported[name] = classes[name]
    parts = {name: _module(f"{_PACKAGE}.{name}", members) for name, members in contents.items()}
    # With an empty path, no further module is taken from a dask-jobqueue that is installed.
    top = _module(_PACKAGE, {**exported, **parts, "__version__": _VERSION, "__path__": []})
    return {module.__name__: module for module in (top, *parts.values())}


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=name == _PACKAGE))
    vars(module).update(members)
    return module
