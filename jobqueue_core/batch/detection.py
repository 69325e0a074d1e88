"""Chooses the scheduler when the user names none."""

from __future__ import annotations

import functools

import dask.config

from jobqueue_core.batch import registry, transport
from jobqueue_core.batch.plugins import Plugins
from jobqueue_core.errors import ConfigError, JobqueueError

_TIMEOUT = 10


def default_scheduler() -> str:
    if named := dask.config.get("jobqueue.default", None):
        return str(named)
    found = detected()
    if len(found) == 1:
        return found[0]
    seen = (
        f"Several schedulers were detected ({', '.join(found)})" if found else "None was detected"
    )
    raise ConfigError(
        f"Name a scheduler, as in make_cluster('slurm'), or set jobqueue.default in the Dask "
        f"config. {seen} on this machine. Installed: {', '.join(registry.installed())}."
    )


def detected() -> list[str]:
    """The schedulers that are here, less any that another of them extends."""
    run = functools.partial(transport.run, timeout=_TIMEOUT)
    chains = []
    for name in registry.installed():
        try:
            plugins = Plugins(name)
            if plugins.detected(run):
                chains.append(plugins)
        except JobqueueError:
            continue  # A broken plugin harms nobody who did not ask for it.
    bases = {base.name for plugins in chains for base in plugins.providers[:-1]}
    return [plugins.name for plugins in chains if plugins.name not in bases]
