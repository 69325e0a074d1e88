"""Cobalt's hooks, in the order of a job's life. Its commands share PBS's names, and no more."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Annotated

from jobqueue_core import (
    Command,
    ConfigError,
    Dialogue,
    Failure,
    Interruption,
    JobSpec,
    JobState,
    Result,
    Status,
    Syntax,
    Variables,
    hookimpl,
)

_SETTINGS = {
    "name": Syntax.flag("--jobname"),
    "queue": Syntax.flag("-q", "--queue"),
    "project": Syntax.flag("-A", "--project"),
    "nodes": Syntax.flag("-n", "--nodecount"),
    "processes": Syntax.flag("--proccount"),
    "walltime": Syntax.flag("-t", "--time"),
    "mode": Syntax.flag("--mode"),
    "output": Syntax.flag("-o", "--output", "-O", "--outputprefix"),
    "error": Syntax.flag("-e", "--error"),
    "debuglog": Syntax.flag("--debuglog"),
    "attributes": Syntax.flag("--attrs"),
}

_STATES = {
    **dict.fromkeys(("queued", "maxrun_hold", "dep_hold", "preempted"), JobState.PENDING),
    **dict.fromkeys(("user_hold", "admin_hold"), JobState.HELD),
    **dict.fromkeys(("starting", "running", "killing", "exiting", "preempting"), JobState.RUNNING),
    "dep_fail": JobState.STUCK,
}


@dataclass(frozen=True)
class Options:
    """The options of Cobalt, where every job needs a walltime."""

    walltime: str = "30m"
    constraint: Annotated[
        str | None, "What the nodes must be, as `--attrs` takes it: `mcdram=cache:numa=quad`."
    ] = None


@hookimpl
def detect() -> Dialogue[bool]:
    result = yield Command(["qstat", "--version"])
    return "cobalt" in (result.stdout + result.stderr).lower()


@hookimpl
def declare_options() -> type:
    return Options


@hookimpl
def directive_syntax() -> Syntax:
    return Syntax(prefix="#COBALT", settings=_SETTINGS, bare_walltimes=("M", "H:M"))


@hookimpl
def build_header(job: JobSpec) -> list[str]:
    if job.gpus:
        raise ConfigError(
            "Cobalt gives whole nodes and cannot ask for gpus. Choose a queue that has them."
        )
    named = {"job_name": job.name, "queue": job.queue, "project or account": job.billed_to}
    named |= {"constraint": job.options.constraint, "log_directory": str(job.log_directory)}
    for option, text in named.items():
        # It expands $jobid, and a job with an accent anywhere stays "starting" for ever.
        if text and ("$" in text or not text.isascii()):
            raise ConfigError(f"{option}={text!r}: Cobalt takes only ASCII, and no '$'.")
    # It demands a walltime, and takes 0 for the longest that the queue allows.
    lines = [f"-n {job.nodes}", f"-t {job.walltime_minutes or 0}", "--mode script"]
    lines += [f"{flag} {value}" for flag, value in _texts(job).items() if " " not in value]
    return [f"#COBALT {line}" for line in lines]


@hookimpl
def submit_command(job: JobSpec, script: Path) -> Command:
    if " " in str(script) or not str(script).isascii():
        raise ConfigError(
            f"Cobalt takes no spaces or accents in {script.parent}. Set shared_temp_directory=."
        )
    # Directives know no quoting, so values with spaces come this way.
    spaced = [word for flag, value in _texts(job).items() if " " in value for word in (flag, value)]
    return Command(["qsub", *spaced, "--jobname", job.unique_name, str(script)])


@hookimpl
def parse_job_id(result: Result) -> str:
    # A bare id counts whatever the exit code: qsub has been seen to queue a job and exit 1.
    # The server may add words after the id, but on a failure those would be a banner.
    return result.job_id(r"(\d+)", *([r"(\d+) .*"] if result.returncode == 0 else []))


@hookimpl
def classify_failure(result: Result) -> Failure | None:
    if re.search(
        r"Connection refused|Failed to connect|Following exception|timed out", result.stderr
    ):
        return Failure.OUTAGE
    return Failure.LIMIT if re.search(r"The limit of .* has been reached", result.stderr) else None


@hookimpl
def find_submission(job: JobSpec) -> Dialogue[list[str]]:
    result = (yield Command(["qstat", "--header", "JobID:JobName"])).checked()
    return [job_id for job_id, name in _table(result).items() if name.endswith(f"-{job.tag}")]


@hookimpl
def job_variables(job: JobSpec) -> Variables:
    # On a cluster, both variables count processes: one to a node, but for --proccount.
    size = "${COBALT_PARTSIZE:-${COBALT_JOBSIZE:-}}"
    return Variables(
        job_id="${COBALT_JOBID:-}",
        nodes=str(job.effective.nodes) if "processes" in job.user_settings else size,
        # A job always has whole nodes. On a Cray, its script runs on none of them.
        cores="${COBALT_PARTCORES:-$(getconf _NPROCESSORS_ONLN)}",
    )


@hookimpl
def query_status(job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    # No deadline: the time limit counts from the end of the prologue, which no column shows.
    columns = "JobID:State:Location:Est_Start_Time:StartTime"
    result = yield Command(["qstat", "--header", columns, *job_ids], env={"TZ": "UTC"})
    found = {}
    for job_id, row in _table(result).items():
        word, *details = re.split(r"  +", row)
        if word in _STATES:
            found[job_id] = _status(word, *details[:3])
        elif word != "done":  # A job is "done" for a moment before it vanishes, however it ended.
            raise result.unexpected()
    return found


@hookimpl
def cancel(job_ids: Sequence[str]) -> Command:
    return Command(["qdel", *job_ids])


def _texts(job: JobSpec) -> dict[str, str]:
    """Flags and their values, less those of the user, whom the command line would overrule."""
    texts = {
        "queue": ("-q", job.queue),
        "project": ("-A", job.billed_to),
        "attributes": ("--attrs", job.options.constraint),
    }
    if "output" not in job.user_settings:
        log = f"{job.log_stem}-1"
        texts["output"] = ("-o", f"{log}.out")
        texts["error"] = ("-e", f"{log}.out")
        texts["debuglog"] = ("--debuglog", f"{log}.cobaltlog")
    ours = (pair for setting, pair in texts.items() if setting not in job.user_settings)
    return {flag: value for flag, value in ours if value}


def _status(word: str, location: str = "", estimate: str = "", start: str = "") -> Status:
    state = _STATES[word]
    # Several nodes show as a range, "node[2-3]", which does not tell where the script runs.
    is_one_node = location != "None" and re.fullmatch(r"[A-Za-z][\w.-]*", location)
    return Status(
        state,
        "" if word in ("queued", "running") else word,
        node=location if is_one_node else "",
        expected_start=_moment(estimate) if state is JobState.PENDING else None,
        started_at=_start_time(start) if state is JobState.RUNNING else None,
        interruption=Interruption.PREEMPTED if word in ("preempting", "preempted") else None,
    )


def _moment(text: str) -> datetime | None:
    try:
        return datetime.strptime(text, "%Y-%m-%d %H:%M:%S").replace(tzinfo=timezone.utc)
    except ValueError:
        return None


def _start_time(text: str) -> datetime | None:
    """Of ``Sat Dec 26 21:15:17 2026 +0000 (UTC)``. strptime's names would follow the locale."""
    written = re.match(r"\w{3} \w{3} +\d+ \d+:\d+:\d+ [12]\d{3} [+-]\d{4}", text, re.A)
    try:
        return parsedate_to_datetime(written[0].replace("-0000", "+0000")) if written else None
    except (ValueError, OverflowError):
        return None


def _table(result: Result) -> dict[str, str]:
    if result.returncode == 1 and not (result.stdout + result.stderr).strip():
        return {}  # Every id has ended. An outage differs only in saying something.
    heading, rule, body = result.checked().stdout.partition("==\n")
    rows = [
        re.fullmatch(r"\s*([0-9]+) +(.*?)\s*", line) for line in body.splitlines() if line.strip()
    ]
    if not rule or "JobID" not in heading or not all(rows):
        raise result.unexpected()
    return {row[1]: row[2] for row in rows if row}
