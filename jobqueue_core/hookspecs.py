"""The contract between the core and a scheduler plugin.

A plugin is a module or object whose functions are marked with ``@hookimpl``. The first four
hooks below make a working scheduler; each of the others buys one thing.

* Hooks do no I/O. They return text or a `Command`, which the core runs with a time limit.
  A hook whose answer is a `Dialogue` is a generator: ``result = yield Command([...])``.
* A hook takes only the parameters it needs. Any hook with a ``job`` parameter gets the
  submission's `JobSpec`; where a call spans submissions, it gets that of a single job.
* Where several plugins implement a hook (see `extends`), the one that extends is asked first,
  and returns ``None`` to defer. Hooks that say "every" are called on all of them instead,
  and cannot be wrappers.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import pluggy

from jobqueue_core.model import (
    Command,
    Dialogue,
    Failure,
    JobSpec,
    Result,
    Status,
    Syntax,
    Variables,
)

hookimpl = pluggy.HookimplMarker("jobqueue")
_hookspec = pluggy.HookspecMarker("jobqueue")
_first = _hookspec(firstresult=True)

REQUIRED = ("build_header", "submit_command", "parse_job_id", "cancel")
ASKED_OF_EACH = ("adjust_job", "edit_header", "declare_options", "inspect_site", "detect")


@_first
def build_header(job: JobSpec) -> list[str]:
    """The directives that ask for ``job``: whole lines, one setting to a line.

    Pass the user's text through `quote`, and raise `ConfigError` for what the scheduler cannot
    do. The core then removes skipped lines and adds the user's own, with the same prefix.
    """


@_first
def submit_command(job: JobSpec, script: Path, header: Sequence[str]) -> Command:
    """The command that submits ``script``, as an argument or as ``stdin=script``.

    The file is executable, and stays in place until its jobs have ended. Ask for an array
    (``job.array_size``) and set ``job.unique_name`` here, where no directive can undo it.
    ``header`` holds the script's final directives, for a command that does not read them itself.
    """


@_first
def parse_job_id(job: JobSpec, result: Result) -> str | Sequence[str]:
    """The id in the submit command's output, whatever its exit code, or raise `SubmitError`.

    Match the scheduler's own line, because a site's banner may hold numbers too;
    `Result.job_id` does that. For an array, return its id if you implement
    `name_array_elements`, and else the id of every element.
    """


@_first
def cancel(job: JobSpec, job_ids: Sequence[str]) -> Command | Sequence[Command]:
    """The command that cancels these jobs, or a list where ids must go one by one.

    ``job_ids`` is never empty. It may hold jobs that have ended, whole arrays, and whatever
    `name_array_elements` returns. A list is run to its end, unless there is an outage. If the
    right command depends on a job's state, ``yield`` a question first, and then return it.
    """


@_first
def query_status(job: JobSpec, job_ids: Sequence[str]) -> Dialogue[Mapping[str, Status]]:
    """The states of these jobs and arrays. Buys pending reasons, and the causes of deaths.

    Answer by job or element id; other ids are ignored. An entry for a whole array stands for
    the elements that have none. **A job left out is taken to be gone**, so raise `CommandError`
    if a command fails or prints anything unexpected. Yield again for a follow-up or a fallback.
    """


@_first
def find_submission(job: JobSpec) -> Dialogue[Sequence[str]]:
    """The ids, as `parse_job_id` gives them, of live jobs whose name ends in ``job.tag``.

    Buys no lost or doubled job when a submit command gives no answer. Raise `CommandError`
    unless the answer is certain.
    """


@_first
def classify_failure(job: JobSpec, result: Result) -> Failure | None:
    """What a failed submit or cancel command means. Buys the right retry.

    With no answer, a command that timed out is an outage and any other is a refusal.
    `Result.classify` looks the output up in a table.
    """


@_first
def job_variables(job: JobSpec) -> Variables:
    """Where a running job finds its id, index and budget. Give any that you can."""


@_first
def name_array_elements(job: JobSpec, job_id: str, first: int, last: int) -> str | None:
    """The id of elements ``first`` to ``last`` of an array, such as ``15_7`` or ``15_[7-9]``.

    Ranges are used only to cancel. Return ``None`` for one if the scheduler has no such form.
    """


@_first
def directive_syntax() -> Syntax:
    """Which setting a directive sets, and how a bare walltime reads.

    Buys a user's directive replacing the generated one, and a deadline that honours it.
    """


@_hookspec
def adjust_job(job: JobSpec) -> JobSpec | None:
    """The job as it is to be asked for: ``dataclasses.replace(job, queue="gpu")``.

    Every plugin is called once, as the cluster is made, and the base last. So this is the place
    to warn, and to refuse a request with a `ConfigError`.
    The workers follow a change of cores or memory.
    """


@_hookspec
def edit_header(job: JobSpec, lines: list[str]) -> list[str] | None:
    """The final directives, given the generated and the user's. Every plugin edits, base first."""


@_hookspec
def declare_options() -> type:
    """A dataclass whose fields become keywords and config keys. Every plugin's are gathered.

    Values are checked against the annotations (``bool``, ``int``, ``float``, ``str``, ``Path``,
    ``timedelta``, `Bytes`, ``Literal``, ``list[str]``, ``dict``, and unions of them), then by
    ``__post_init__``, and arrive as ``job.options.<name>``. ``Annotated[int, "text"]`` gives a
    field its help. A field named like an existing option only sets that option's default.
    """


@_hookspec
def inspect_site(job: JobSpec) -> Dialogue[Mapping[str, object]]:
    """Values that the site itself can give for options. Every plugin is asked, once.

    They replace defaults, never what the user set. The scheduler's commands may be missing:
    leave out what cannot be learned. A value for ``launcher`` buys jobs of several nodes.
    """


@_first
def detect() -> Dialogue[bool]:
    """Whether this is the scheduler of this machine. Buys ``make_cluster()`` with no name.

    It is not inherited. A plugin that is detected wins over the one it extends.
    """


@_first
def extends() -> str:
    """The name of the installed plugin that supplies every hook this one lacks."""
