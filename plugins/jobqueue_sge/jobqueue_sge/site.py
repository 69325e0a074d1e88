"""Grid Engine's options, and what the site itself says of them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from jobqueue_core import Command, Dialogue, JobSpec

# Those that count resident memory come first: a limit on address space is far too tight for Python.
MEMORY_RESOURCES = ("m_mem_free", "h_rss", "mem_free", "virtual_free", "h_data", "h_vmem", "s_vmem")
MEMORY_NAMES = (*MEMORY_RESOURCES, "mem", "mfree", "mf", "vf", "ram_free")
AMOUNTS = (*MEMORY_NAMES, "gpu", "gpus", "gpu_card", "ngpus", "disk", "tmpfs", "scratch")
"""The resources that are recognised in a user's directives."""
_MEMORY = rf"(?:\b|-l)(?:{'|'.join(MEMORY_NAMES)})=([\w.]+)"
_ENVIRONMENTS_INSPECTED = 12


@dataclass(frozen=True)
class Options:
    """The options of Grid Engine, most of them names that each site chooses."""

    walltime: str = "30m"
    resource_spec: Annotated[str | None, "Value of a further `-l`."] = None
    parallel_environment: Annotated[
        str | None, "The one that keeps a job's slots on one host. Unset, `qconf` is asked."
    ] = None
    memory_resource: Annotated[
        str | None, "Resource by which memory is requested. Unset, one that the site counts."
    ] = None
    memory_per: Annotated[Literal["slot", "job"], "How that resource is counted."] = "slot"
    gpu_resource: Annotated[str, "Resource by which GPUs are requested."] = "gpu"
    exclusive: Annotated[bool, "Share the node with no other job: `-l exclusive=true`."] = False
    reservation: Annotated[str | None, "Advance reservation to run in: `-ar`."] = None


def memory_directive(job: JobSpec) -> str | None:
    own = job.user_settings
    return next((own[name] for name in MEMORY_NAMES if name in own), None)


def own_memory(job: JobSpec) -> str | None:
    """The memory that the user's own words ask for."""
    in_spec = re.search(_MEMORY, job.options.resource_spec or "")
    return memory_directive(job) or (in_spec and in_spec[1])


def own_requests(job: JobSpec) -> dict[str, str]:
    """The amounts that the user's own words ask for, by resource. Time is none of them."""
    in_spec = re.findall(r"(\w+)=([0-9][\w.]*)(?:,|\s|$)", job.options.resource_spec or "")
    in_directives = [(name, job.user_settings.get(name)) for name in AMOUNTS]
    requests = [*in_spec, *in_directives]
    return {name: amount for name, amount in requests if amount and not name.endswith("_rt")}


def inspect(job: JobSpec) -> Dialogue[dict[str, object]]:
    options: Options = job.options
    found: dict[str, object] = {}
    needs_slots = job.cores > 1 and not (
        options.parallel_environment or "cores" in job.user_settings
    )
    needs_memory = options.memory_resource or (job.memory and not own_memory(job))
    rows: list[tuple[str, ...]] = []
    if needs_memory or own_requests(job):
        listing = yield Command(["qconf", "-sc"])
        rows = re.findall(r"(?m)^(\S+) +(\S+) +\S+ +\S+ +\S+ +(\S+)", listing.stdout)
    # How each resource is counted, by its name and by its shortcut.
    counted = {name: per for *names, per in rows for name in names}
    # The user's amounts were written for one slot, and more slots would multiply them.
    if needs_slots and not any(_is_per_slot(name, counted) for name in own_requests(job)):
        found["parallel_environment"] = yield from _single_host_environment(job)
    if needs_memory:
        consumable = (name for name in MEMORY_RESOURCES if counted.get(name, "NO") != "NO")
        found["memory_resource"] = options.memory_resource or next(consumable, None)
    own = next((name for name in own_requests(job) if name in MEMORY_NAMES), None)
    if counted.get(str(own or found.get("memory_resource"))) in ("JOB", "HOST"):
        found["memory_per"] = "job"
    # An array's jobs share their id, and so would share a file that is named by it alone.
    logs = (job.user_settings.get(stream, "") for stream in ("output", "error"))
    if any("$JOB_ID" in log and "$TASK_ID" not in log for log in logs):
        found["arrays"] = False
    return found


def _is_per_slot(name: str, counted: Mapping[str, str]) -> bool:
    """Limits such as h_vmem are multiplied even where the site does not count them."""
    per = counted.get(name, "YES")
    return per == "YES" or (per == "NO" and name.startswith(("h_", "s_")))


def _single_host_environment(job: JobSpec) -> Dialogue[str | None]:
    """The usual one, or the only one. Among several others, the choice is the user's."""
    listing = yield Command(["qconf", "-spl"])
    words = listing.stdout.split() if listing.returncode == 0 else []
    names = [word for word in words if word.isprintable()]  # Each goes into a command.
    queue = (job.user_settings.get("queue") or job.queue or "").partition("@")[0]
    if names and re.fullmatch(r"\w[\w.-]*", queue):  # With one that it lacks, no job would start.
        details = yield Command(["qconf", "-sq", queue])
        if offered := re.search(r"(?m)^pe_list(.*)", details.stdout.replace("\\\n", " ")):
            names = [name for name in names if name in re.split(r"[\s,=\[\]]", offered[1])]
    suitable = []
    for name in sorted(names, key=lambda name: name != "smp")[:_ENVIRONMENTS_INSPECTED]:
        details = yield Command(["qconf", "-sp", name])
        if re.search(r"allocation_rule\s+\$pe_slots", details.stdout):
            if name == "smp":
                return name
            suitable.append(name)
    return suitable[0] if len(suitable) == 1 and len(names) <= _ENVIRONMENTS_INSPECTED else None
