"""Asks bjobs, and reads its answers. Its exit code says little, so all goes by the text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from jobqueue_core import Command, CommandError, Dialogue, JobState, Result, Status
from jobqueue_lsf.site import NO_RETRIES

_STATES = {
    JobState.PENDING: "PEND WAIT PROV",
    JobState.HELD: "PSUSP",
    JobState.RUNNING: "RUN USUSP SSUSP UNKWN",
    JobState.COMPLETED: "DONE",
    JobState.FAILED: "EXIT ZOMBI",
}
_STATE_OF = {word: state for state, words in _STATES.items() for word in words.split()}
_WORD = "|".join(_STATE_OF)
_ENDINGS = {
    "TERM_RUNLIMIT": JobState.TIMEOUT,
    **dict.fromkeys(("TERM_OWNER", "TERM_FORCE_OWNER", "TERM_BUCKET_KILL"), JobState.CANCELLED),
    **dict.fromkeys(("TERM_ADMIN", "TERM_FORCE_ADMIN"), JobState.CANCELLED),
}

_FIELDS = "jobid jobindex stat exit_code exit_reason pend_reason delimiter='|'"
_FIELD_ROW = re.compile(rf"(\d+)\|(\d+)\|({_WORD})\|(\d{{1,9}}|-)\|([^|]*)\|(.*)", re.A)
# The index of an element is the suffix of its name, which stands before the date.
_TABLE_ROW = re.compile(
    rf"(\d+) +\S+ +({_WORD}) .*? (\S+?)(\[\d+\])? +\S+ +\d+ +[\d:]+( +\d+)?", re.A
)
_NONE = re.compile(r"Job <(.*)> is not found|No (unfinished |pending |matching )?job found")


def statuses(job_ids: Sequence[str], *, has_fields: bool) -> Dialogue[dict[str, Status]]:
    if has_fields:
        result = yield _bjobs("-a", "-noheader", "-o", _FIELDS, *job_ids)
        if not re.search(r"(?i)usage:|valid field|illegal option", result.stderr + result.stdout):
            return _accounted_for(dict(_field_rows(result)), job_ids, result)
    result = yield _bjobs("-a", "-w", *job_ids)
    found = {job_id: _status(word) for job_id, word, _, _ in _table_rows(result)}
    _accounted_for(found, job_ids, result)
    waiting = [i for i, s in found.items() if s.state in (JobState.PENDING, JobState.HELD)]
    if waiting:
        arrays = dict.fromkeys(job_id.partition("[")[0] for job_id in waiting)
        for job_id, word, _, reason in _table_rows((yield _bjobs("-p", "-w", *arrays))):
            found[job_id] = _status(word, reason)
    return found


def find(tag: str) -> Dialogue[list[str]]:
    result = yield _bjobs("-w")
    rows = list(_table_rows(result))
    if not (rows and result.returncode == 0) and not _NONE.search(result.stderr + result.stdout):
        raise CommandError(result.message)
    ids = (job_id.partition("[")[0] for job_id, _, name, _ in rows if name.endswith(f"-{tag}"))
    return list(dict.fromkeys(ids))


def _bjobs(*arguments: str) -> Command:
    return Command(["bjobs", *arguments], env={**NO_RETRIES, "LSB_BJOBS_FORMAT": None})


def _field_rows(result: Result) -> Iterator[tuple[str, Status]]:
    for line in result.stdout.splitlines():
        if row := _FIELD_ROW.fullmatch(line.strip()):
            number, index, word, code, ended, waits = ("" if f == "-" else f for f in row.groups())
            status = _status(word, ended if _STATE_OF[word].ended else waits, code)
            yield (number if index == "0" else f"{number}[{index}]"), status


def _table_rows(result: Result) -> Iterator[tuple[str, str, str, str]]:
    """Id, state, name, and the reasons that are indented below the row."""
    for block in re.split(r"\n(?! )", result.stdout):
        line, *reasons = map(str.strip, block.split("\n"))
        if row := _TABLE_ROW.fullmatch(line):
            yield row[1] + (row[4] or ""), row[2], row[3], " ".join(reasons)


def _accounted_for(
    found: dict[str, Status], asked: Sequence[str], result: Result
) -> dict[str, Status]:
    """Only an id that bjobs itself calls unknown may be missing."""
    unknown = {match[1] for match in _NONE.finditer(result.stderr + result.stdout)}
    missing = set(asked) - unknown - {job_id.partition("[")[0] for job_id in found}
    if result.cut_short or (missing and None not in unknown):
        raise CommandError(result.message)
    return found


def _status(word: str, reason: str = "", code: str = "") -> Status:
    state = _STATE_OF[word]
    if state is JobState.HELD:
        return Status(state, f"{reason or word} (see bresume)")
    if state.ended:
        # DONE is no proof of exit code 0: a job that was killed can show it too.
        return Status(
            _ENDINGS.get(reason.partition(":")[0], state), reason, int(code) if code else None
        )
    return Status(state, reason or ("" if word in ("RUN", "PEND") else word))
