"""Each way in which we may differ from dask-jobqueue, by its words on the migration page."""

import json
import re
import warnings

import dask.config
from dask.utils import parse_bytes

from jobqueue_core import ConfigError

MIB = 2**20

REFUSALS = {
    "cannot ask for an array": "A directive that asks for an array is refused",
    "must name sh, bash": "A prologue for csh is refused",
}


def ours(case, make):
    """What ``make`` returns for the case, or None if that is refused for a listed reason."""
    section = {"jobqueue": {case["scheduler"]: case["config"]}}
    with dask.config.set(section), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return make(case["scheduler"], **case["keywords"])
        except ConfigError as error:
            if not any(words in str(error) for words in REFUSALS):
                raise AssertionError(f"We refuse {json.dumps(case)}") from error
    return None


def _near(amount, wanted, slack):
    return isinstance(amount, int | float) and 0 <= amount - wanted <= slack


def _finer_memory(scheduler, options, total, theirs, we):
    """Both cover what the option asks for, and we are within a MiB of it on each node."""
    if scheduler == "htcondor":
        return total == "memory" and _near(we.memory, theirs.memory or 0, MIB)
    nodes = theirs.nodes if isinstance(theirs.nodes, int) else 1
    wanted = parse_bytes(options["memory"]) * nodes
    covered = _near(theirs.memory, wanted, 2**30 * nodes) and _near(we.memory, wanted, MIB * nodes)
    return total == "memory" and covered


def _lsf_memory(scheduler, options, total, theirs, we):
    if (scheduler, total) != ("lsf", "memory"):
        return False
    wanted = options.get("mem") or parse_bytes(options["memory"])
    before, now = theirs.memory or {}, we.memory or {}
    generated = {"reserved": None, "limit": -(-wanted // 10**6) * MIB}
    return all(
        now.get(kind) == before.get(kind)
        or (before.get(kind) == generated[kind] and _near(now.get(kind), wanted, MIB * we.cores))
        or (kind == "reserved" and kind not in before and now.get(kind) == now.get("limit"))
        for kind in generated
    )


def _grid_engine_is_told(scheduler, options, total, theirs, we):
    """Only of what the user's own words leave out."""
    if scheduler != "sge":
        return False
    if total == "cores":
        return "-pe" not in str(options) and we.cores == options["cores"]
    if total != "memory" or theirs.memory:
        return False
    (amount,) = we.memory.values()
    return _near(amount, parse_bytes(options["memory"]), MIB * we.cores)


def _time_in_resource_spec(scheduler, options, total, theirs, we):
    written = re.search(r"h_rt=900|walltime=02:00:00", options.get("resource_spec", ""))
    return total == "time" and bool(written) and we.time in (900, 7200)


def _one_request_on_oar(scheduler, options, total, theirs, we):
    has_own = scheduler == "oar" and "-l /" in str(options["job_extra_directives"])
    return has_own and total != "memory" and getattr(we, total) < getattr(theirs, total)


def _moab_has_no_select(scheduler, options, total, theirs, we):
    skipped = scheduler == "moab" and options.get("job_directives_skip") == ["select"]
    if total == "cores":
        return skipped and (theirs.cores, we.cores) == (1, options["cores"])
    covered = _near(we.memory, parse_bytes(options["memory"]), MIB)
    return skipped and total == "memory" and theirs.memory is None and covered


TOTALS = {
    "On Moab, skipping `select` skips nothing": _moab_has_no_select,
    "Memory is rounded up to whole MiB, not to GiB": _finer_memory,
    "On LSF, units are powers of 1024, and memory is also reserved": _lsf_memory,
    "On Grid Engine, cores and memory are requested": _grid_engine_is_told,
    "A time limit in `resource_spec` beats `walltime`": _time_in_resource_spec,
    "On OAR, your `-l` replaces ours, and is no alternative to it": _one_request_on_oar,
}


def unlisted(case, theirs, we):
    """The totals that differ for no reason that the migration page gives."""
    options = case["config"] | case["keywords"]
    return [
        total
        for total in theirs._fields
        if getattr(theirs, total) != getattr(we, total)
        and not any(rule(case["scheduler"], options, total, theirs, we) for rule in TOTALS.values())
    ]
