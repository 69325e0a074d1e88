"""LSF's options, and what the site itself says of them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from jobqueue_core import Bytes, Command, Dialogue

# Otherwise LSF's commands wait for a daemon that is down, for ever.
NO_RETRIES = {"LSB_NTRIES": "1"}
# LSF has translations of its messages and dates. Not for bsub, whose job would inherit it.
IN_ENGLISH = {"LC_ALL": "C"}

# From this version a request can say "/host", which beats the site's way of counting.
PER_HOST_SINCE = (10, 1, 0, 9)

# By their first letter, which is all that LSF needs.
UNITS = {letter: 1024**power for power, letter in enumerate("kmgtpe", 1)}

_READ_CONF = """for folder in "$LSF_ENVDIR" "$LSF_CONFDIR" /etc; do
    [ -n "$folder" ] && command -p cat "$folder/lsf.conf" 2>/dev/null && break
done"""


@dataclass(frozen=True)
class Options:
    """The options of LSF. Several only stand in for what the site cannot be asked."""

    walltime: str = "30m"
    ncpus: Annotated[int | None, "Slots to ask for, if not `cores`."] = None
    # A few bytes, as in mem=15, are common at sites that give memory by the slot and ignore -M.
    mem: Annotated[Bytes | int | None, "Memory to ask for, if not `memory`."] = None
    use_stdin: Annotated[bool, "Give bsub the script on stdin, rather than its path."] = True
    lsf_units: Annotated[
        Literal["kb", "mb", "gb", "tb", "pb", "eb", "k", "m", "g", "t", "p", "e"] | None,
        "The site's `LSF_UNIT_FOR_LIMITS`. Unset, it is read from `lsf.conf`.",
    ] = None
    lsf_version: Annotated[str | None, "Such as `10.1.0.13`. Unset, `lsid` is asked."] = None
    reserve_memory_per: Annotated[
        Literal["host", "slot", "none"] | None,
        "How the site counts `rusage[mem]`, or `none` to reserve nothing. Unset, it is detected.",
    ] = None
    limit_memory_per: Annotated[Literal["job", "slot"], "How the site counts `-M`."] = "job"
    constraint: Annotated[str | None, "What the hosts must be, as inside `select[]`."] = None
    exclusive: Annotated[bool, "Share the hosts with no other job: `-x`."] = False
    reservation: Annotated[str | None, "The advance reservation to run in: `-U`."] = None
    # The core's own, which is declared so that the hooks can read it.
    job_directives_skip: list[str] = field(default_factory=list)


def version_of(text: str | None) -> tuple[int, ...]:
    """Empty if unknown."""
    return tuple(int(part) for part in re.findall(r"[0-9]{1,6}", text or ""))


def is_lava(options: Options) -> bool:
    """Whether it is volclava or OpenLava, whose versions are below those of any LSF in use."""
    return () < version_of(options.lsf_version) < (6,)


def inspect(options: Options, *, asks_for_memory: bool) -> Dialogue[dict[str, object]]:
    # Workers share what the job asks for, unless the user says what they may have.
    found: dict[str, object] = {"cores": options.ncpus, "memory": options.mem}
    banner = ""
    if options.lsf_version is None:
        banner = (yield Command(["lsid"], env=NO_RETRIES)).stdout  # Printed even if LIM is down.
        version = re.search(r"(?im)^.*(?:LSF|lava)\D*(\d+(?:\.\d+)+)", banner, re.A)
        found["lsf_version"] = version and version[1]
    if not (asks_for_memory or options.mem):
        return found
    if options.lsf_units is None:
        conf = yield Command(["/bin/sh", "-c", _READ_CONF])
        # Left unset, volclava counts -M in MB, and LSF in KB.
        found["lsf_units"] = unit_in(conf.stdout) or ("mb" if "volclava" in banner else None)
    version_text = options.lsf_version or found["lsf_version"]
    if options.reserve_memory_per is None and version_of(str(version_text)) < PER_HOST_SINCE:
        parameters = yield Command(["bparams", "-l" if "lava" in banner else "-a"], env=NO_RETRIES)
        flags = re.findall(r"(?im)RESOURCE_RESERVE_PER_(?:TASK|SLOT)\s*=\s*(\w)", parameters.stdout)
        if flags and parameters.returncode == 0:
            found["reserve_memory_per"] = "slot" if set(flags) & set("Yy1") else "host"
    return found


def unit_in(conf: str) -> str | None:
    """The last ``LSF_UNIT_FOR_LIMITS`` of an lsf.conf, such as ``mb``."""
    setting = (
        r"""(?im)^[\ufeff \t]*(?:export[ \t]+)?LSF_UNIT_FOR_LIMITS[ \t]*=[ \t"']*([^\s"'#;]*)"""
    )
    values = re.findall(setting, conf.replace("\r", "\n"))
    if not values or not values[-1]:
        return None
    unit: str = values[-1].lower()
    return f"{unit}b" if len(unit) == 1 else unit
