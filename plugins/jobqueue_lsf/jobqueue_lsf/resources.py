"""Amounts of memory and GPUs, in the site's terms."""

from __future__ import annotations

import re

from jobqueue_lsf.site import PER_HOST_SINCE, UNITS, Options, version_of


def limit(memory: int, slots: int, nodes: int, options: Options, reserved: str) -> str:
    """The value of ``-M``. LSF refuses one below the amount that the user has ``reserved``."""
    whole, shares = (memory, slots) if options.limit_memory_per == "slot" else (memory * nodes, 1)
    if amount := re.fullmatch(r"([\d.]+)([KMGTPE]?)B?", reserved.upper()):
        unit = UNITS[(amount[2] or options.lsf_units or "m")[0].lower()]
        whole = max(whole, int(float(amount[1]) * unit) * shares)
    return _amount(whole, shares, "kb", options)


def gpus(count: int, model: str | None, options: Options) -> str:
    """The value of ``-gpu``. A site that reserves per task multiplies a bare count by the slots."""
    per = "/host" if version_of(options.lsf_version) >= PER_HOST_SINCE else ""
    return f"num={count}{per}" + (f":gmodel={model}" if model else "")


def reservation(memory: int, slots: int, options: Options) -> str | None:
    """The value of ``rusage[mem=]``, unless a wrong guess could multiply it by the slots."""
    per = options.reserve_memory_per or ("host" if slots == 1 else None)
    if per in ("host", "slot"):
        return _amount(memory, slots if per == "slot" else 1, "mb", options)
    if per is None and version_of(options.lsf_version) >= PER_HOST_SINCE:
        return _amount(memory, 1, "mb", options) + "/host"
    return None


def _amount(memory: int, shares: int, unit_if_unset: str, options: Options) -> str:
    """One share, rounded up. A suffix spares a guess at the unit, or rounding to a coarse one."""
    unit = UNITS[(options.lsf_units or unit_if_unset)[0]]
    inexact = unit > UNITS["m"] and memory % (unit * shares)
    if (inexact or not options.lsf_units) and version_of(options.lsf_version) >= (10, 1, 0, 2):
        return f"{-(-memory // (UNITS['m'] * shares))}MB"
    return str(-(-memory // (unit * shares)))
