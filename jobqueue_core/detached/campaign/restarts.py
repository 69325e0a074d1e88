"""Has ``client.restart()`` restart the workers and drop the clients' futures, but not the campaign.

Dask would forget every task, and leave the names of datasets that nothing will ever compute.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jobqueue_core.dask_features import Feature
from jobqueue_core.detached.campaign.graph import KEEPER
from jobqueue_core.detached.service import Served
from jobqueue_core.results import PUBLISHED

RESTARTING = Feature(
    "client.restart() deletes a campaign",
    {
        "scheduler:handlers.restart": "Patched, to leave the campaign's tasks alone.",
        "scheduler:client_comms": "The clients that are programs.",
        "scheduler:client_send": "Tells them that their futures are gone.",
    },
)


def keep_through_restarts(served: Served, before_each: Callable[[], None]) -> None:
    if not served.features.has(RESTARTING):
        return
    scheduler = served.cluster.scheduler
    usual = scheduler.handlers["restart"]

    @functools.wraps(usual)  # Dask reads its signature.
    async def restart(**message: Any) -> None:
        before_each()
        clients = scheduler.clients
        keepers = (name for name in clients if name == KEEPER or name.startswith(PUBLISHED))
        if not any(clients[name].wants_what for name in keepers):
            return await usual(**message)  # type: ignore[no-any-return]
        for name in clients.keys() & scheduler.client_comms.keys():
            if not name.startswith("Client-worker"):  # Its task would fail, and not run again.
                keys = [ts.key for ts in clients[name].wants_what]
                scheduler.client_releases_keys(keys, name, message["stimulus_id"])
                scheduler.client_send(name, {"op": "restart"})
        await served.lasting.park_all()
        await scheduler.restart_workers(**message)

    scheduler.handlers["restart"] = restart
