"""Asks qstat, and reads its answers. A job that has ended leaves its list at once.

No deadline is given. After a qalter, qstat shows the new h_rt of a running job, but the node
still enforces the old one.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from jobqueue_core import Command, CommandError, Dialogue, Interruption, JobSpec, JobState, Status
from jobqueue_sge import grants

# A state is a string of letters, of which the first found here counts.
_LETTERS = {
    "E": JobState.STUCK,
    "dsSTrtx": JobState.RUNNING,
    "h": JobState.HELD,
    "qwNP": JobState.PENDING,  # The capitals are Univa's, for a job that was preempted.
}
_JOBS_EXPLAINED = 100  # The details of each run to a page.


@dataclass(frozen=True)
class Row:
    """One job, or one task of an array, as qstat lists it."""

    number: str
    task: str
    name: str
    letters: str
    queue: str
    """Such as ``all.q@node1``, once the job runs."""
    start: str
    slots: str
    requests: str


def rows() -> Dialogue[list[Row]]:
    # "$user" is qstat's own word. With -s, it beats any filter in the site's defaults.
    # Not "-s a", which in Open Cluster Scheduler 9.2 takes in jobs that have ended.
    argv = ["qstat", "-u", "$user", "-s", "prs", "-g", "d", "-r", "-xml"]
    result = yield Command(argv, env=grants.IN_UTC)
    text = result.checked().stdout
    document = re.search(r"(?s)<job_info\b.*</job_info>", text)
    try:
        root = ElementTree.fromstring(document[0] if document else "")
    except (ElementTree.ParseError, ValueError):
        raise result.unexpected() from None
    return [_row(job) for job in root.iter("job_list")]


def _row(job: ElementTree.Element) -> Row:
    fields = ("JB_job_number", "tasks", "JB_name", "state", "queue_name", "JAT_start_time", "slots")
    requests = (f"{each.get('name')}={each.text}" for each in job.iter("hard_request"))
    return Row(*[*(job.findtext(field, "") for field in fields), ",".join(requests)])


def statuses(job: JobSpec, job_ids: Sequence[str]) -> Dialogue[dict[str, Status]]:
    asked = set(job_ids)
    ours = {row: _state(row) for row in (yield from rows()) if row.number in asked}
    waiting = dict.fromkeys(
        row.number for row, state in ours.items() if state is not JobState.RUNNING
    )
    details = {}
    if waiting:
        result = yield Command(["qstat", "-j", ",".join(list(waiting)[:_JOBS_EXPLAINED])])
        _, *parts = re.split(r"(?m)^job_number: +(\d+)", result.stdout)
        details = dict(zip(parts[::2], parts[1::2], strict=True))
    reasons = {number: _reasons(details.get(number, "")) for number in waiting}
    found, runs = {}, {}
    for row, state in ours.items():
        known = reasons.get(row.number, {})
        error = known.get(row.task or "1", "it could not be started")
        reason = {
            JobState.STUCK: f"{row.letters}, {error}",
            JobState.HELD: f"{row.letters} (see qrls)",
            JobState.PENDING: known.get("", ""),
        }.get(state, "" if row.letters in ("r", "t") else row.letters)
        job_id = f"{row.number}.{row.task}" if row.task else row.number
        found[job_id] = Status(
            state, reason, node=row.queue.partition("@")[2], interruption=_interruption(row, state)
        )
        if state is JobState.RUNNING:
            runs[job_id] = grants.Run(row.start, "", row.slots, row.queue, row.requests)
    return (yield from grants.with_grants(found, runs, job.options.gpu_resource))


def _state(row: Row) -> JobState:
    for letters, state in _LETTERS.items():
        if set(letters) & set(row.letters) and re.fullmatch(r"[0-9]*", row.task):
            return state
    raise CommandError(f"qstat shows job {row.number} {row.task} in the state {row.letters!r}.")


def _interruption(row: Row, state: JobState) -> Interruption | None:
    letters = set(row.letters)
    if state is JobState.RUNNING and letters & set("sST") and "d" not in letters:
        return Interruption.SUSPENDED
    # R says that the job was rescheduled, but not why: its node may have been lost.
    if state is JobState.PENDING and letters & set("RNP"):
        return Interruption.PREEMPTED
    return None


def _reasons(details: str) -> dict[str, str]:
    """Each task's error, and under "" why the job waits."""
    errors = re.findall(
        r"(?m)^(?:error[ _]reason)? +(\d+): +(?:\S+ \S+ \[[\d:]+\]: )?(.*)", details
    )
    waits = re.search(r"(?m)^scheduling info: +(.*)", details)
    return {"": waits[1] if waits else "", **dict(errors)}
