"""Finds the cluster that a handle is for: by its name, or by starting it detached."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from distributed.security import Security

from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.detached.listing import resting_campaigns
from jobqueue_core.detached.on_this_host import OnThisHost, error_of
from jobqueue_core.detached.over_ssh import OverSsh
from jobqueue_core.detached.places import Place, await_contact, place_of
from jobqueue_core.errors import JobqueueError, suggest
from jobqueue_core.host.tunnel import Tunnel
from jobqueue_core.recovery.ledger import Ledger
from jobqueue_core.security import folder_of, load_client_keys

logger = logging.getLogger("jobqueue")


@dataclass(frozen=True)
class Found:
    """How this process reaches a cluster."""

    name: str
    address: str
    security: Security
    place: Place | None = None
    """Only a detached cluster has one."""
    tunnel: Tunnel | None = None


def by_name(name: str) -> Found:
    """A name is a detached cluster's first, and else that of one which some process holds."""
    place = place_of(name)
    if found := _started_by(place, place.resume):
        return found
    clusters = dict(not_dead())
    chosen = [i for i, facts in clusters.items() if name in (i, facts["name"])]
    if len(chosen) > 1:
        raise JobqueueError(f"Several clusters are named {name!r}. Use an id: {', '.join(chosen)}.")
    if not chosen:
        hint = place.why_not_running()
        known = [
            *(facts["name"] for facts in clusters.values()),
            *(r["cluster"] for r in resting_campaigns()),
        ]
        hint = f" {hint}" if hint else suggest(name, known)
        raise JobqueueError(f"No cluster named {name!r} is running.{hint} See `jobqueue ps`.")
    facts = clusters[chosen[0]]
    try:
        return Found(facts["name"], facts["address"], load_client_keys(folder_of(chosen[0], facts)))
    except OSError as error:
        raise JobqueueError(f"The cluster {name!r} does not answer: {error}") from error


def by_options(options: UserOptions) -> Found:
    """The detached cluster that these options describe. It is started unless it runs."""
    name, host = options.core_value("name") or options.scheduler, options.core_value("submit_host")
    place = OverSsh(name, host, options.core_value("python")) if host else OnThisHost(name)
    found = _started_by(place, lambda: place.start(options))
    assert found
    return found


def _started_by(place: Place, start: Callable[[], dict[str, Any] | None]) -> Found | None:
    while started := start():
        if started["news"]:
            logger.warning("%s", started["news"])
        state = await_contact(place)
        if "contact" in state:
            for message in state["contact"]["warnings"]:
                warnings.warn(message, stacklevel=3)
            return _through(place, state["contact"])
        # Otherwise it is an earlier cluster that has only now turned out to have ended.
        if started["new"] or state["ending"]["error"]:
            raise error_of(place.name, state["ending"])
    return None


def not_dead() -> Iterator[tuple[str, dict[str, Any]]]:
    """For each cluster that may be running, the id and the facts of its first ledger."""
    addresses = set()  # Each pool of a cluster has a ledger.
    for ledger in Ledger.all():
        with contextlib.suppress(JobqueueError):
            if ledger.owner() != "dead" and (facts := ledger.facts())["address"] not in addresses:
                addresses.add(facts["address"])
                yield ledger.path.name, facts


def _through(place: Place, contact: Mapping[str, Any]) -> Found:
    security = Security(require_encryption=bool(contact["keys"]), **contact["keys"])
    if isinstance(place, OnThisHost):
        return Found(place.name, contact["address"], security, place)
    protocol, _, host_and_port = contact["address"].partition("://")
    tunnel = Tunnel(place.ssh, host_and_port)
    return Found(place.name, f"{protocol}://127.0.0.1:{tunnel.port}", security, place, tunnel)
