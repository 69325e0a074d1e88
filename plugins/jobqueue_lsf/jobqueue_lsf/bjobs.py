"""Asks bjobs, and reads its answers. Its exit code says little, so all goes by the text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from jobqueue_core import Command, CommandError, Dialogue, Interruption, JobState, Result, Status
from jobqueue_lsf import hosts, times
from jobqueue_lsf.site import IN_ENGLISH, NO_RETRIES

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
# By state, or by the reason for an end. UNKWN is not here: the job may still be at work.
_INTERRUPTIONS = {
    "USUSP": Interruption.SUSPENDED,
    "SSUSP": Interruption.SUSPENDED,
    "TERM_PREEMPT": Interruption.PREEMPTED,
    "TERM_LOAD": Interruption.PREEMPTED,  # The host was too busy.
    "TERM_WINDOW": Interruption.PREEMPTED,  # The queue's run window closed.
    "TERM_REQUEUE_ADMIN": Interruption.PREEMPTED,
    "ZOMBI": Interruption.NODE_FAILED,
    "TERM_ZOMBIE": Interruption.NODE_FAILED,
    "TERM_REMOVE_HUNG_JOB": Interruption.NODE_FAILED,
}

_FIELDS = "jobid jobindex stat exit_code exit_reason pend_reason"
_DETAILS = ("first_host", "estimated_start_time", "start_time", "finish_time", "nalloc_slot")
_GPUS = "gpu_alloc"  # Early fix packs of LSF 10 lack it.
_FIELD_ROW = re.compile(rf"(\d+)\|(\d+)\|({_WORD})\|(\d{{1,9}}|-)\|([^|]*)\|(.*)", re.A)
# The index of an element is the suffix of its name, which stands before the date. With -W, the
# date is one word, and the start and the finish are among the columns that follow.
_STAMP = r"[\d/]+-[\d:]+"
_TABLE_ROW = re.compile(
    rf"(\d+) +\S+ +({_WORD}) (.*?) (\S+?)(\[\d+\])? +"
    rf"(?:\S+ +\d+ +[\d:]+(?: +\d+)?|{_STAMP} .* ({_STAMP}|-) +({_STAMP}|-)(?: +[\d-]+)?)",
    re.A,
)
_NONE = re.compile(r"Job <(.*)> is not found|No (unfinished |pending |matching )?job found")
_UNKNOWN_FLAG = r"(?i)usage:|valid field|illegal option"
_WAITING = (JobState.PENDING, JobState.HELD)


@dataclass(frozen=True)
class _Row:
    id: str
    name: str
    status: Status
    slots: Counter[str]


def statuses(
    job_ids: Sequence[str], *, has_fields: bool, exclusive: bool
) -> Dialogue[dict[str, Status]]:
    for details in ((*_DETAILS, _GPUS), _DETAILS) if has_fields else ():
        fields = " ".join([_FIELDS, *details, "delimiter='|'"])
        result = yield _bjobs("-a", "-noheader", "-o", fields, *job_ids, **times.IN_FULL)
        said = result.stderr + result.stdout
        if not re.search(_UNKNOWN_FLAG, said):
            return _accounted_for(dict(_field_rows(result, details)), job_ids, result)
        if _GPUS not in said.lower():
            break
    return (yield from _from_table(job_ids, exclusive))


def find(tag: str) -> Dialogue[list[str]]:
    result = yield _bjobs("-w")
    rows = list(_table_rows(result))
    is_answer = (rows and result.returncode == 0) or _NONE.search(result.stderr + result.stdout)
    if result.cut_short or not is_answer:
        raise CommandError(result.message)
    ours = [row.id for row in rows if row.name.endswith(f"-{tag}")]
    if not ours and re.search(rf"-{re.escape(tag)}[\s\[]", result.stdout):
        raise result.unexpected()  # It is there, in a row that we cannot read.
    return list(dict.fromkeys(job_id.partition("[")[0] for job_id in ours))


def _from_table(job_ids: Sequence[str], exclusive: bool) -> Dialogue[dict[str, Status]]:
    result = yield _bjobs("-a", "-W", *job_ids)
    rows = list(_table_rows(result))
    found = _accounted_for({row.id: row.status for row in rows}, job_ids, result)
    if waiting := [i for i, status in found.items() if status.state in _WAITING]:
        arrays = dict.fromkeys(job_id.partition("[")[0] for job_id in waiting)
        for row in _table_rows((yield _bjobs("-p", "-w", *arrays))):
            found[row.id] = row.status
    if exclusive:  # The table has only the slots that were asked for.
        sizes = yield from hosts.sizes(host for row in rows for host in row.slots)
        for row in rows:
            whole = sum(sizes[h] for h in row.slots) if row.slots.keys() <= sizes.keys() else 0
            found[row.id] = replace(found[row.id], cores=whole or None)
    return found


def _bjobs(*arguments: str, **more: str) -> Command:
    env = {**NO_RETRIES, **IN_ENGLISH, **times.IN_UTC, "LSB_BJOBS_FORMAT": None, **more}
    return Command(["bjobs", *arguments], env=env)


def _field_rows(result: Result, details: Sequence[str]) -> Iterator[tuple[str, Status]]:
    now = datetime.now(timezone.utc)  # The times may have no year.
    for line in result.stdout.splitlines():
        if not (row := _FIELD_ROW.fullmatch(line.strip())):
            continue
        # A pending reason can hold the delimiter. A row without the details still has a state.
        *first, rest = row.groups()
        is_whole = rest.count("|") >= len(details)
        fields = [*first, *(rest.rsplit("|", len(details)) if is_whole else [rest])]
        number, index, word, code, ended, waits, *values = (
            "" if field.strip() == "-" else field.strip() for field in fields
        )
        told = dict.fromkeys((*_DETAILS, _GPUS), "") | dict(zip(details, values, strict=False))
        reason = ended if _STATE_OF[word].ended else waits
        status = _status(word, reason, code, hosts.slots_in(told["first_host"]))
        status = _with_times(status, told["start_time"], told["finish_time"], now)
        if word == "PEND":
            status = replace(status, expected_start=times.moment(told["estimated_start_time"], now))
        # "L" marks the run limit. "E" and "X" mark the user's own estimate, which ends nothing.
        elif word == "RUN" and status.started_at and told["finish_time"].endswith(" L"):
            status = replace(status, deadline=times.moment(told["finish_time"], now))
        if status.state not in _WAITING:
            # For an exclusive job, these are all the slots of its hosts.
            slots = re.fullmatch(r"[1-9][0-9]{0,8}", told["nalloc_slot"])
            cores = int(slots[0]) if slots else None
            status = replace(status, cores=cores, gpus=hosts.gpus_in(told[_GPUS]))
        yield (number if index == "0" else f"{number}[{index}]"), status


def _table_rows(result: Result) -> Iterator[_Row]:
    """Any reasons are indented below the row."""
    now = datetime.now(timezone.utc)
    for block in re.split(r"\n(?! )", result.stdout):
        line, *reasons = map(str.strip, block.split("\n"))
        if row := _TABLE_ROW.fullmatch(line):
            number, word, places, name, index, start, finish = row.groups("")
            # The queue, the submitting host, and then the job's hosts if it has any.
            columns = places.split()
            slots = hosts.slots_in(columns[2] if len(columns) > 2 else "")
            status = _with_times(_status(word, " ".join(reasons), "", slots), start, finish, now)
            yield _Row(number + index, name, replace(status, cores=slots.total() or None), slots)


def _accounted_for(
    found: dict[str, Status], asked: Sequence[str], result: Result
) -> dict[str, Status]:
    """Only an id that bjobs itself calls unknown may be missing."""
    unknown = {match[1] for match in _NONE.finditer(result.stderr + result.stdout)}
    numbers = Counter(job_id.partition("[")[0] for job_id in found)
    missing = set(asked) - unknown - found.keys() - numbers.keys()
    # An element whose row cannot be read would seem gone, since its array is there.
    printed = Counter(re.findall(r"(?m)^(\d+)[ |]", result.stdout))
    has_unread_rows = any(printed[number] > read for number, read in numbers.items())
    if result.cut_short or has_unread_rows or (missing and None not in unknown):
        raise CommandError(result.message)
    return found


def _with_times(status: Status, start: str, finish: str, now: datetime) -> Status:
    """A job that was cancelled as it waited has a finish time too."""
    started_at = times.moment(start, now)
    if not started_at or status.state in _WAITING:
        return status
    ended_at = times.moment(finish, now) if status.state.ended else None
    return replace(status, started_at=started_at, ended_at=ended_at)


def _status(word: str, reason: str, code: str, slots: Counter[str]) -> Status:
    return replace(
        _state(word, reason, code),
        node=next(iter(slots), ""),
        interruption=_INTERRUPTIONS.get(reason.partition(":")[0]) or _INTERRUPTIONS.get(word),
    )


def _state(word: str, reason: str, code: str) -> Status:
    state = _STATE_OF[word]
    if state is JobState.HELD:
        return Status(state, f"{reason or word} (see bresume)")
    if state.ended:
        # DONE is no proof of exit code 0: a job that was killed can show it too.
        return Status(
            _ENDINGS.get(reason.partition(":")[0], state), reason, int(code) if code else None
        )
    return Status(state, reason or ("" if word in ("RUN", "PEND") else word))
