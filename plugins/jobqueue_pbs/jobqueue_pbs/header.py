"""The directives that PBS, Torque and Moab share, and how the user's own are read."""

from __future__ import annotations

import re
from collections.abc import Mapping

from jobqueue_core import ConfigError, JobSpec, Syntax, quote

_SIZE = r"([0-9]{1,18})([kmgtp]?)b?\b"


def resource(name: str, value: str = r"\S+") -> str:
    """The expression for a resource in a ``-l``. The same text in ``-v`` is only a variable."""
    return rf"""(?:^|\s)-l\s*["']?(?:\S*?[,:+\0])?(?:{name})=({value})"""


SETTINGS = {
    "name": Syntax.flag("-N"),
    "array": Syntax.flag("-J", "-t"),
    "queue": Syntax.flag("-q"),
    "account": Syntax.flag("-A"),
    "project": Syntax.flag("-P"),
    "select": resource("select|nodes"),
    "chunks": resource("select", r"[^,\s]+"),
    "cores": resource("ncpus|ppn", r"\d+"),
    "memory": resource("mem", r"\w+"),
    "gpus": resource("n?gpus", r"\d+"),
    "walltime": resource("walltime", r"[\d:]+"),
    "place": resource("place"),
    "rerun": Syntax.flag("-r"),
    "output": Syntax.flag("-o"),
    "error": Syntax.flag("-e"),
    "join": Syntax.flag("-j"),
}


def directives(job: JobSpec, requests: list[str], index: str, queue: str | None) -> list[str]:
    """The whole header, around the values of ``-l`` in which the schedulers differ."""
    if not re.fullmatch(r"[A-Za-z0-9_.+-]{1,200}", job.name):
        raise ConfigError(f"job_name={job.name!r}: PBS takes up to 200 letters, digits and _ . + -")
    project = job.options.pbs_project
    # With min_walltime or max_walltime, the scheduler chooses the limit.
    has_limit = spec_value(job, "(?:min_|max_)?walltime")
    log = f"{job.log_stem}-{index if job.array_size > 1 else 1}.out"
    lines = [
        f"-N {job.unique_name}",
        queue and f"-q {_quote(queue, 'queue')}",
        job.account and f"-A {_quote(job.account, 'account')}",
        project and f"-P {_quote(project, 'pbs_project')}",
        *(f"-l {request}" for request in requests if request),
        job.walltime and not has_limit and f"-l walltime={job.walltime_clock}",
        "error" not in job.user_settings and "-j oe",  # It would void the user's -e.
        # The file is copied back through a shell, and a colon names a host.
        f"-o {log}" if re.fullmatch(r"[\w@+./-]+", job.log_stem, re.A) else "-o /dev/null",
    ]
    return [f"#PBS {line}" for line in lines if line]


def spec_value(job: JobSpec, name: str, value: str = r"[^,\s]+") -> str:
    """What ``resource_spec`` gives for a resource, or nothing."""
    found = re.search(resource(name, value), f"-l {job.options.resource_spec or ''}")
    return found[1] if found else ""


def remaining_spec(job: JobSpec, settings: Mapping[str, str]) -> str:
    """``resource_spec``, less what the user's directives ask for anew.

    The core drops a whole line for one such clash, and the rest of the request would go with it.
    """

    def replaced(text: str) -> bool:
        patterns = (settings[name] for name in job.user_settings if name in settings)
        return any(re.search(pattern, f"-l {text}") for pattern in patterns)

    spec: str = job.options.resource_spec or ""
    if not replaced(spec):
        return spec
    kept = []
    for request in spec.split(","):
        first, *amounts = request.split(":")
        if not replaced(first):
            kept.append(":".join([first, *(each for each in amounts if not replaced(each))]))
    return ",".join(kept)


def memory_per_node(job: JobSpec, size: str, select: str) -> int | None:
    """A ``mem`` inside ``select`` is for one chunk. Any other is for the whole job."""
    amount = re.fullmatch(_SIZE, size, re.I)
    if not amount:
        return None
    total: int = int(amount[1]) * 1024 ** " kmgtp".index(amount[2].lower() or " ")
    return total if re.search(r"\bmem=", select) else total // job.nodes


def asks_for_gpus(job: JobSpec) -> bool:
    """If not, a ``CUDA_VISIBLE_DEVICES`` in the job comes from the user's profile or ``-V``."""
    in_directives = "gpus" in job.user_settings or "gpus=" in job.user_settings.get("tasks", "")
    return bool(job.gpus or in_directives or spec_value(job, "n?gpus"))


def is_skipped(job: JobSpec, request: str) -> bool:
    return any(text in f"#PBS -l {request}" for text in job.options.job_directives_skip)


def word(value: str, option: str, shape: str, example: str) -> str:
    """A value that goes inside ``-l``, where no quoting could keep it from adding a request."""
    if not re.fullmatch(shape, value, re.A):
        raise ConfigError(f"{option}={value!r} cannot be used. Write it like {example!r}.")
    return value


def refuse_constraint(job: JobSpec) -> None:
    """For a job whose nodes the user asks for in their own words."""
    if job.options.constraint:
        raise ConfigError(
            "constraint cannot be added to your own request for nodes. Write "
            f"':{job.options.constraint}' there, in resource_spec or job_extra_directives."
        )


def _quote(value: str, option: str) -> str:
    return quote(value, option, refuse='"\\')
