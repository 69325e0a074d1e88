"""From a scheduler's name and the user's options to a job template for each pool.

The steps are: gather the options, ask the site for the values that the user left out, check
them all, and let the plugins adjust the job. Whatever is wrong with a request comes out here.
"""

from __future__ import annotations

import dataclasses
import functools
import secrets
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from jobqueue_core.batch import allocation
from jobqueue_core.batch.request import Executor, JobRequest, request_for
from jobqueue_core.batch.template import JobTemplate, template_for
from jobqueue_core.batch.user_options import UserOptions, without_none
from jobqueue_core.errors import ConfigError
from jobqueue_core.host import transport
from jobqueue_core.host.ssh import Ssh
from jobqueue_core.model import Command, Result
from jobqueue_core.options import sources
from jobqueue_core.options.old_names import replace_foreign_shell
from jobqueue_core.options.sources import Config, Layer
from jobqueue_core.plugins import detection

# Each pool has two threads, a ledger and a watchdog process, and polls the scheduler by itself.
MAX_POOLS = 256
# Somebody is waiting for make_cluster, and can do without these answers.
_INSPECTION_TIMEOUT = 10
# A Dask scheduler would pay for these and not use them, or they would not fit its cores.
_ONLY_FOR_WORKERS = ("nodes", "gpus", "processes", "threads_per_worker")


def new_pool_id() -> str:
    return secrets.token_hex(4)


def default_scheduler(config: Config | None = None) -> str:
    return detection.default_scheduler(config or Config(), _run_here)


def detected() -> list[str]:
    return detection.detected(_run_here)


def configure(
    scheduler: str,
    keywords: Mapping[str, Any],
    execute: Executor | None = None,
    pool_id: str | None = None,
    pool: str | None = None,
) -> JobTemplate:
    """The template of a single pool. ``execute`` takes the place of really running commands."""
    options = UserOptions(scheduler, keywords, Config())
    return _template(options, pool_id or new_pool_id(), options.layers(pool), execute)


def configure_scheduler_job(
    options: UserOptions, pool_id: str, walltime: float | None = None
) -> JobTemplate:
    """The template of the job that a cluster itself runs in. ``walltime`` beats the options."""
    defaults = {"job_name": "dask-scheduler"}
    not_inherited = dict.fromkeys(_ONLY_FOR_WORKERS, "") | {"drain": False}
    own = dict(options.scheduler_job_layer() or {})
    own.pop("submit_host", None)  # That is for the job to submit through.
    if walltime:
        own |= sources.layer({"walltime": timedelta(seconds=walltime)}, "")
    layers = [sources.layer(defaults, ""), *options.layers(), sources.layer(not_inherited, ""), own]
    template = _template(options, pool_id, layers)
    if template.job().nodes > 1:
        raise ConfigError("scheduler_job cannot have several nodes: a Dask scheduler uses one.")
    return template


def pools_as_given(scheduler: str, keywords: Mapping[str, Any]) -> dict[str, Layer]:
    """Each named pool's own options, from the keywords or the config. It is valid as ``pools``."""
    options = UserOptions(scheduler, keywords, Config())
    names = map(str, options.schema.resolve(options.layers(), {}).cluster.pools)
    return {name: options.layers(name)[-1] for name in names}


def configure_pools(
    scheduler: str | None, keywords: Mapping[str, Any], config: Config, first_id: str
) -> dict[str, JobTemplate]:
    """A template for each pool of a cluster, by name."""
    scheduler = scheduler or default_scheduler(config)
    options = UserOptions(scheduler, keywords, config)
    if options.detaches:
        raise ConfigError("This class cannot detach. Use make_cluster(), or pass detach=False.")
    settings = options.schema.resolve(options.layers(), {})
    names = [str(name) for name in settings.cluster.pools]
    if settings.cluster.in_allocation:
        if names:
            raise ConfigError("pools cannot be combined with in_allocation.")
        request = request_for(first_id, options.load_plugins(), settings)
        return {"default": _in_allocation(request, scheduler, keywords, config)}
    if not names:
        return {"default": _template(options, first_id, options.layers())}
    if "scheduler_job" in names:
        raise ConfigError("A pool cannot be named 'scheduler_job', since reports use that name.")
    if len(names) > MAX_POOLS:
        raise ConfigError(f"That is {len(names)} pools, and a cluster has at most {MAX_POOLS}.")
    ids = [first_id, *(new_pool_id() for _ in names[1:])]
    return {
        name: _template(options, pool_id, options.layers(name))
        for name, pool_id in zip(names, ids, strict=True)
    }


def _template(
    options: UserOptions, pool_id: str, layers: list[Layer], execute: Executor | None = None
) -> JobTemplate:
    plugins = options.load_plugins()
    as_given = request_for(pool_id, plugins, options.schema.resolve(layers, {}), execute)
    settings = replace_foreign_shell(options.schema.resolve(layers, _inspect_site(as_given)))
    return template_for(request_for(pool_id, plugins, settings, execute))


def _in_allocation(
    request: JobRequest, scheduler: str, keywords: Mapping[str, Any], config: Config
) -> JobTemplate:
    # What the job holds beats the config, which describes other jobs.
    filling = {**allocation.granted(request), **without_none(keywords)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would be about a job that is never submitted.
        filled = UserOptions(scheduler, filling, config)
        as_if_submitted = _template(filled, request.pool_id, filled.layers())
    local = UserOptions("local", allocation.as_local(as_if_submitted, keywords), config)
    return _template(local, request.pool_id, local.layers())


def _inspect_site(request: JobRequest) -> Layer:
    """Values for options that the user may have left out."""
    run = functools.partial(request.run, timeout=_INSPECTION_TIMEOUT)
    found: dict[str, Any] = {}
    job = request.spec
    if job.gpus > 1:
        found["cores"] = job.gpus  # One for each GPU's worker.
        if request.settings.is_default("cores"):
            job = dataclasses.replace(job, cores=job.gpus)
    if host := request.settings.commands.submit_host:
        found["shared_temp_directory"] = Ssh(host).state_home() / "clusters"
    launchers = [each.place for each in request.plugins.each("build_launcher") if not each.wraps]
    for inspector in request.plugins.each("inspect_site"):
        answer = without_none(inspector.call(run, job=job) or {})
        if inspector.place < max(launchers, default=0):
            answer.pop("launcher", None)  # A plugin that extends this one has its own.
        found |= answer
    return sources.layer(found, "the site")


def _run_here(command: Command) -> Result:
    return transport.run(command, _INSPECTION_TIMEOUT)
