"""The cores and GPUs that a job holds.

qstat shows only what a job asked for on each node. One that has its nodes to itself is charged
for all that they have, which pbsnodes shows.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jobqueue_core import Command, Dialogue

Attributes = Mapping[str, Any]

_NOT_INSTALLED = 127
# pbsnodes sends the server a request for each name, and just one for all nodes.
_MOST_BY_NAME = 50


class Grant(NamedTuple):
    """Either is None if it is not known."""

    cores: int | None = None
    gpus: int | None = None


def on_pbs(jobs: Mapping[str, Attributes]) -> Dialogue[dict[str, Grant]]:
    """Of jobs that have started. A site can make a node exclusive, whatever a job asks for."""
    chunks = {job_id: _chunks(job) for job_id, job in jobs.items()}
    vnodes = yield from _nodes((name for each in chunks.values() for name, _ in each), "-v")
    if vnodes is None:
        return {}
    grants = {}
    hosts: dict[str, Attributes] = {}
    for job_id, job in jobs.items():
        place = str(resource(job, "Resource_List", "place")).split(":")
        shared, whole = [], {}
        for name, asked in chunks[job_id]:
            vnode = vnodes.get(name, {})
            sharing = _sharing(place, vnode.get("sharing", ""))
            host = vnode.get("resources_available.host", name)
            if sharing == "exclhost" and host != name:  # The host may have other vnodes.
                if host not in hosts:
                    hosts[host] = ((yield from _nodes([host])) or {}).get(host, {})
                whole[host] = hosts[host]
            elif sharing in ("excl", "exclhost"):
                whole[name] = vnode
            else:
                shared.append(asked)
        sizes = _sizes(whole.values(), "resources_available.ncpus", "resources_available.ngpus")
        grants[job_id] = _total([*shared, *sizes])
    return grants


def on_torque(jobs: Mapping[str, Attributes]) -> Dialogue[dict[str, Grant]]:
    """Of jobs that have started."""
    slots = {job_id: _slots(job.get("exec_host", "")) for job_id, job in jobs.items()}
    exclusive = [job_id for job_id, job in jobs.items() if _is_exclusive_on_torque(job)]
    nodes = (yield from _nodes(host for job_id in exclusive for host in slots[job_id])) or {}
    grants = {}
    for job_id, job in jobs.items():
        if job_id in exclusive:
            whole = (nodes.get(host, {}) for host in slots[job_id])
            grants[job_id] = _total(_sizes(whole, "np", "gpus"))
        else:
            # With -l ncpus, a job has one slot, and as many cores as it asked for.
            cores = max(sum(slots[job_id].values()), count(job.get("Resource_List.ncpus")) or 0)
            gpus = sum(_slots(job.get("exec_gpus", "")).values())
            grants[job_id] = Grant(cores or None, gpus or None)
    return grants


def resource(job: Attributes, attribute: str, name: str) -> object:
    """JSON nests what the text form calls ``attribute.name``."""
    nested = job.get(attribute)
    return nested.get(name) if isinstance(nested, dict) else job.get(f"{attribute}.{name}")


def count(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"[0-9]{1,9}", str(value)) else None


def _nodes(names: Iterable[str], *flags: str) -> Dialogue[dict[str, Attributes] | None]:
    """Their attributes, or None if pbsnodes could not answer this time."""
    if not (wanted := sorted(set(names))):
        return {}
    result = yield Command(
        ["pbsnodes", *flags, *(wanted if len(wanted) <= _MOST_BY_NAME else ["-a"])]
    )
    blocks = re.findall(r"(?m)^(\S+)\n((?:[ \t]+.*\n?)+)", result.stdout)
    if result.cut_short or not (blocks or result.returncode in (0, _NOT_INSTALLED)):
        return None
    return {name: dict(re.findall(r"(\S+) = (.*)", body)) for name, body in blocks}


def _chunks(job: Attributes) -> list[tuple[str, Grant]]:
    """Each vnode of ``(a:ncpus=4:ngpus=1)+(b[0]:ncpus=2+b[1]:ncpus=2)``, and the job's share."""
    chunks = []
    for name, text in re.findall(r"(\w[^():+]*)(:[^()+]*)", str(job.get("exec_vnode"))):
        amounts = dict(re.findall(r":(\w+)=([^:]*)", text))
        chunks.append((name, Grant(count(amounts.get("ncpus", 0)), count(amounts.get("ngpus")))))
    return chunks


def _sharing(place: list[str], of_vnode: str) -> str:
    """``shared``, ``excl`` or ``exclhost``, by the table in pbs_node_attributes(7)."""
    if of_vnode == "ignore_excl":
        return "shared"
    strength, _, way = of_vnode.partition("_")
    asked = [word for word in place if word in ("shared", "excl", "exclhost")]
    return asked[0] if asked and strength != "force" else way


def _slots(places: str) -> dict[str, int]:
    """How many each host has in a list such as ``a/0-3,6+b/0+b/1``."""
    slots: dict[str, int] = {}
    for host, ranges in re.findall(r"(\w[\w.-]*)/([0-9,-]+)", places):
        for first, last in re.findall(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", ranges):
            slots[host] = slots.get(host, 0) + int(last or first) - int(first) + 1
    return slots


def _is_exclusive_on_torque(job: Attributes) -> bool:
    # Maui and Moab take the policy from -l or from -W x=.
    policy = f"naccesspolicy={job.get('Resource_List.naccesspolicy')} {job.get('x')}"
    is_alone = re.search(r"(?i)naccesspolicy[=:]single(job|task)", policy)
    return bool(is_alone) or job.get("node_exclusive") == "True"


def _sizes(nodes: Iterable[Attributes], cores: str, gpus: str) -> list[Grant]:
    return [Grant(count(node.get(cores)), count(node.get(gpus))) for node in nodes]


def _total(parts: list[Grant]) -> Grant:
    if any(part.cores is None for part in parts):
        return Grant()
    cores, gpus = sum(p.cores or 0 for p in parts), sum(p.gpus or 0 for p in parts)
    return Grant(cores or None, gpus or None)  # A site may have its own name for GPUs.
