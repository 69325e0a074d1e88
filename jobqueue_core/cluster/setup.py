"""Everything about a cluster that is settled before it starts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from distributed import Scheduler
from distributed.security import Security

from jobqueue_core.batch.configure import configure_pools
from jobqueue_core.cluster import forgotten
from jobqueue_core.cluster.network import scheduler_keywords
from jobqueue_core.cluster.pool import Pool
from jobqueue_core.costs import Bill
from jobqueue_core.detached import RunningCluster, handle_on_detached, options_if_detached
from jobqueue_core.fleet import Nodes
from jobqueue_core.host import transport
from jobqueue_core.host.executor import SerialExecutor
from jobqueue_core.options.schema import ClusterOptions
from jobqueue_core.options.sources import Config
from jobqueue_core.security import choose_security


@dataclass(frozen=True)
class Setup:
    """The pools, and how to make the Dask scheduler that they share."""

    pools: list[Pool]
    options: ClusterOptions
    security: Security
    make_scheduler: Callable[[], Scheduler]
    bill: Bill


def set_up(
    scheduler: str | None,
    keywords: Mapping[str, Any],
    first_id: str,
    close_at_exit: Callable[[], bool],
    *,
    on_event_loop: bool,
) -> Future[Setup]:
    """It is done, or has raised, on return, unless commands would have held up an event loop."""
    work = functools.partial(_set_up, scheduler, keywords, Config(), first_id, close_at_exit)
    future: Future[Setup] = Future()
    if not on_event_loop:
        future.set_result(work())
        return future
    try:
        with transport.no_commands():
            future.set_result(work())
    except transport.WouldBlock:
        executor = SerialExecutor("jobqueue set-up")
        future = executor.submit(work)
        executor.close()
    return future


def _set_up(
    scheduler: str | None,
    keywords: Mapping[str, Any],
    config: Config,
    first_id: str,
    close_at_exit: Callable[[], bool],
) -> Setup:
    templates = configure_pools(scheduler, keywords, config, first_id)
    nodes = Nodes()
    pools = [Pool(name, template, nodes, close_at_exit) for name, template in templates.items()]
    settings = pools[0].template.settings
    security, protocol = choose_security([pool.template.settings for pool in pools])
    arguments = scheduler_keywords(settings)
    arguments.update(security=security, protocol=protocol)
    make_scheduler = functools.partial(settings.cluster.scheduler_cls or Scheduler, **arguments)
    bill = Bill(pools, settings.cluster.max_core_hours)
    return Setup(pools, settings.cluster, security, make_scheduler, bill)


def handle_if_detached(scheduler: str | None, keywords: Mapping[str, Any]) -> RunningCluster | None:
    """None for a cluster that is to run in this process."""
    options = options_if_detached(scheduler, keywords)
    if options is None:
        return None
    forgotten.warn_of_others(stacklevel=3)
    return handle_on_detached(options, keywords)
