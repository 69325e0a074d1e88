"""What a handle can ask of the cluster: any of its methods and attributes, and a few more."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jobqueue_core.cluster.group import PoolNames, named
from jobqueue_core.cluster.hosted import clients_have_heard
from jobqueue_core.errors import JobqueueError
from jobqueue_core.version import __version__


def find(cluster: Any, name: str) -> Callable[..., Any]:
    """The function to run on the cluster's event loop, for a handle that calls ``name``."""
    if name in _FOR_HANDLES:
        return functools.partial(_FOR_HANDLES[name], cluster)
    if name not in dir(cluster):
        raise JobqueueError(
            f"The cluster runs jobqueue-core {__version__}, which has no {name}. "
            "Use the same version in both processes."
        )
    member = getattr(cluster, name)
    return member if callable(member) else lambda: member


def pool_scaling(cluster: Any) -> dict[str, bool]:
    """For each pool, whether it has been scaled or adapts."""
    return {pool.name: bool(pool.target or pool.adaptive) for pool in cluster._pools}


def _adapt(cluster: Any, *args: Any, **options: Any) -> tuple[float, float]:
    """The `Adaptive` itself cannot leave this process."""
    adaptive = cluster.adapt(*args, **options)
    return adaptive.minimum, adaptive.maximum


def _stop_adapting(cluster: Any, pool: PoolNames) -> None:
    for each in named(cluster._pools, pool):
        each.stop_adapting()


async def _set_max_core_hours(cluster: Any, core_hours: float | None) -> None:
    cluster.max_core_hours = core_hours
    await clients_have_heard()


_FOR_HANDLES: dict[str, Callable[..., Any]] = {
    "adapt": _adapt,
    "stop_adapting": _stop_adapting,
    "pool_scaling": pool_scaling,
    "set_max_core_hours": _set_max_core_hours,
}
