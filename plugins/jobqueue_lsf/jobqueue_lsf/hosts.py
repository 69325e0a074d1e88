"""The hosts of a job, and the slots that it has on them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from jobqueue_core import Command, Dialogue, JobSpec
from jobqueue_lsf.site import NO_RETRIES

# In a job, LSB_MCPU_HOSTS has pairs of a host and its tasks. A host can come more than once.
_PAIRS = "echo ${LSB_MCPU_HOSTS:-}"
NAMES = f"{_PAIRS} | awk '{{ for (i = 1; i < NF; i += 2) if (!seen[$i]++) print $i }}'"
SLOTS_HERE = (
    f"$({_PAIRS} | awk '{{ for (i = 1; i < NF; i += 2) if ($i == $1) n += $(i + 1); print n }}')"
)
# The processors come second, since they count threads that the site may not charge for.
ALL_SLOTS_HERE = (
    f"""$({{ set +e; LSB_NTRIES=1 timeout 10 bhosts -w "$({NAMES} | sed q)" """
    "| awk 'NR == 2 { print $4 }'; getconf _NPROCESSORS_ONLN; } 2>/dev/null "
    "| awk '$1 + 0 > 0 && !seen++')"
)


def are_exclusive(job: JobSpec) -> bool:
    """With ``-nnodes``, LSF itself lists every slot, and the script's own host is shared."""
    own = job.user_settings
    return (job.options.exclusive or "exclusive" in own) and "whole_nodes" not in own


def slots_in(places: str) -> Counter[str]:
    """Of a list such as ``4*node1:node2:node2``. The script runs on the first."""
    slots: Counter[str] = Counter()
    for count, host in re.findall(r"(?:([0-9]{1,9})\*)?(\w[\w.-]*)", places):
        slots[host] += int(count or 1)
    return slots


def gpus_in(allocation: str) -> int | None:
    """Of ``node1:0,1,0,1;node2:3``, which names a GPU once for each task that may use it."""
    ids = re.findall(r":([0-9][^;]*)", allocation)
    return sum(len(set(each.split(","))) for each in ids) or None


def sizes(names: Iterable[str]) -> Dialogue[dict[str, int]]:
    """The slots of each host. One that has no limit is left out, as are all if bhosts fails."""
    if not (wanted := sorted(set(names))):
        return {}
    result = yield Command(["bhosts", "-w", *wanted], env=NO_RETRIES)
    rows = re.findall(r"(?m)^(\S+) +\S+ +\S+ +([1-9][0-9]{0,8}) ", result.stdout)
    return {name: int(slots) for name, slots in rows}
