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
GPU_NAMES = ("gpu", "gpus", "gpu_card", "ngpus")
AMOUNTS = (*MEMORY_NAMES, *GPU_NAMES, "disk", "tmpfs", "scratch")
"""The resources that are recognised in a user's directives."""
EXCLUSIVE = r"(?:^|[\s,]|-l)(excl(?:usive)?)(?:=(?i:true|t|1)|(?![\w=]))"
# Grid Engine kills a job that passes these, where it only plans by the others.
_LIMITS = ("m_mem_free", "h_rss", "h_data", "h_vmem", "s_vmem")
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
        str | None, "Resources by which memory is requested, with commas. Unset, `qconf` is asked."
    ] = None
    memory_per: Annotated[Literal["slot", "job"], "How those resources are counted."] = "slot"
    gpu_resource: Annotated[str, "Resource by which GPUs are requested."] = "gpu"
    exclusive: Annotated[bool, "Share the node with no other job: `-l exclusive=true`."] = False
    reservation: Annotated[str | None, "Advance reservation to run in: `-ar`."] = None


@dataclass(frozen=True)
class Complex:
    """A resource, as the site has defined it."""

    requestable: str
    counted: str
    """``YES`` for each slot, ``JOB``, ``HOST`` or ``NO``."""
    default: str

    @property
    def per_job(self) -> bool:
        return self.counted in ("JOB", "HOST")


def complexes() -> Dialogue[dict[str, Complex]]:
    """By name and by shortcut."""
    listing = yield Command(["qconf", "-sc"])
    rows = re.findall(r"(?m)^(\S+) +(\S+) +\S+ +\S+ +(\S+) +(\S+) *(\S*)", listing.stdout)
    return {name: Complex(*row[2:]) for row in rows for name in row[:2]}


def bytes_in(amount: str) -> int | None:
    size = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?)([kmgtKMGT]?)", amount)
    if not size:
        return None
    base = 1024 if size[2].isupper() else 1000
    return int(float(size[1]) * base ** " kmgt".index(size[2].lower() or " "))


def own_slots(job: JobSpec) -> int | None:
    """The fewest that the user's own ``-pe`` asks for."""
    if "cores" not in job.user_settings:
        return None
    return int(least[0]) if (least := re.match(r"[1-9]\d*", job.user_settings["cores"])) else 1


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
    known = (yield from complexes()) if needs_memory or own_requests(job) else {}
    # The user's amounts were written for one slot, and more slots would multiply them.
    if needs_slots and not any(_is_per_slot(name, known) for name in own_requests(job)):
        found["parallel_environment"] = yield from _single_host_environment(job)
    names = [name for name in own_requests(job) if name in MEMORY_NAMES][:1]
    if needs_memory:
        is_parallel = options.parallel_environment or found.get("parallel_environment")
        slots = own_slots(job) or (job.cores if is_parallel else 1)
        chosen = options.memory_resource or _memory_resources(known, job.memory or 0, slots)
        found["memory_resource"] = chosen or None
        names = names or chosen.split(",")
    if any(known[name].per_job for name in names if name in known):
        found["memory_per"] = "job"
    # An array's jobs share their id, and so would share a file that is named by it alone.
    logs = (job.user_settings.get(stream, "") for stream in ("output", "error"))
    if any("$JOB_ID" in log and "$TASK_ID" not in log for log in logs):
        found["arrays"] = False
    return found


def _memory_resources(known: Mapping[str, Complex], memory: int, slots: int) -> str:
    """The first that the site counts, and any that a job cannot do without."""
    counted = [name for name in MEMORY_RESOURCES if name in known and known[name].counted != "NO"]
    needed = []
    for name in counted:
        resource = known[name]
        # A job that does not request a consumable limit is held to its default, even one of 0.
        default = (bytes_in(resource.default) or 0) * (1 if resource.per_job else slots)
        is_too_low = name in _LIMITS and resource.default != "INFINITY" and default < memory
        if is_too_low or resource.requestable == "FORCED":
            needed.append(name)
    # All get the same amount, so the first joins only others that are counted as it is.
    first = [n for n in counted[:1] if all(known[n].per_job == known[m].per_job for m in needed)]
    return ",".join(dict.fromkeys([*first, *needed]))


def _is_per_slot(name: str, known: Mapping[str, Complex]) -> bool:
    """Limits such as h_vmem are multiplied even where the site does not count them."""
    per = known[name].counted if name in known else "YES"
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
