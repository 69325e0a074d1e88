"""The contract between the core and a scheduler plugin.

A plugin is a module or object whose functions are marked with ``@hookimpl``. The first four
hooks below make a working scheduler; each of the others enables one thing.

* Hooks do no I/O. They return text or a `Command`, which the core runs with a time limit.
  A hook whose answer is a `Dialogue` is a generator: ``result = yield Command([...])``.
* A hook takes only the parameters that it needs, by name.
* Where several plugins implement a hook (see `extends`), the one that extends is asked first.
  It returns ``None`` to defer to the next, also after it has yielded commands.
* A hook marked ``@hookimpl(wrapper=True)`` edits the others' answer: ``answer = yield``. It gets
  the answer itself, after any commands have run. Where the hook may yield commands, so may its
  wrapper.
* Hooks that say "every" are called on all plugins instead, and cannot be wrappers.
* An answer of the wrong type is a `PluginError`, which names the plugin and the hook.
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
ASKED_OF_EACH = (
    "adjust_job",
    "edit_header",
    "declare_options",
    "inspect_site",
    "detect",
    "omit_hooks",
)


@_first
def build_header(job: JobSpec) -> list[str]:
    """The directives that ask for a job: whole lines, one setting to a line.

    Pass the user's text through `quote`, and raise `ConfigError` for what the scheduler cannot
    do. The core then removes skipped lines and adds the user's own, with the same prefix.

    :param job: What this submission asks for.
    """


@_first
def submit_command(job: JobSpec, script: Path, header: Sequence[str], script_text: str) -> Command:
    """The command that submits the script, as an argument or as ``stdin=script``.

    Ask for an array (``job.array_size``) and set ``job.unique_name`` here, where no directive can
    undo it. To fetch a token or copy a file first, ``yield`` those commands, and then return this
    one. They run only for a real submission: a check of the options, or ``jobqueue script``, stops
    at the first ``yield``.

    :param job: What this submission asks for.
    :param script: An executable file, which stays in place until its jobs have ended.
    :param header: The script's final directives, for a command that does not read them itself.
    :param script_text: What that file holds, for a request that must carry it.
    """


@_first
def parse_job_id(job: JobSpec, result: Result) -> str | Sequence[str]:
    """The id in the submit command's output, or raise `SubmitError`.

    Match the scheduler's own line, because a site's banner may hold numbers too;
    `Result.job_id` does that. For an array, return its id if you implement
    `name_array_elements`, and else the id of every element, in the order of their indices. If
    the output does not show that order, ``yield`` a question first.

    :param job: What this submission asked for.
    :param result: What the submit command did, whatever its exit code.
    """


@_first
def cancel(job: JobSpec, job_ids: Sequence[str]) -> Command | Sequence[Command]:
    """The command that cancels these jobs, or a list of commands where ids must go one by one.

    A list is run to its end, unless there is an outage. If the right command depends on a job's
    state, ``yield`` a question first, and then return it.

    :param job: A single job of this pool, for its options.
    :param job_ids: Never empty. It may hold jobs that have ended, whole arrays, and whatever
        `name_array_elements` returns.
    """


@_first
def query_status(job: JobSpec, job_ids: Sequence[str]) -> Dialogue[Mapping[str, Status]]:
    """The states of these jobs. Enables pending reasons, and the causes of deaths.

    Answer by job or element id; other ids are ignored. An entry for a whole array stands for
    the elements that have none. **A job left out is taken to be gone**, so raise `CommandError`
    if a command fails or prints anything unexpected. Yield again for a follow-up or a fallback.

    :param job: A single job of this pool, for its options.
    :param job_ids: Plain jobs and whole arrays, as `parse_job_id` gave them.
    """


@_first
def query_history(job: JobSpec, job_ids: Sequence[str]) -> Dialogue[Mapping[str, Status]]:
    """How these jobs ended, from the scheduler's accounting. Enables the causes of silent deaths.

    It is asked seldom, and a few times at most for one job. Leave out a job that the accounting
    lacks so far, and raise `CommandError` if the site keeps none.

    :param job: A single job of this pool, for its options.
    :param job_ids: Plain jobs and array elements that `query_status` left out, although nobody
        asked them to end.
    """


@_first
def find_submission(job: JobSpec) -> Dialogue[Sequence[str]]:
    """The ids, as `parse_job_id` gives them, of live jobs whose name ends in ``job.tag``.

    With it, no job is lost or doubled when a submit command gives no answer. An empty list means
    that there are none, so raise `CommandError` unless the answer is certain.

    :param job: The submission to look for.
    """


@_first
def list_nodes(job: JobSpec) -> Dialogue[Sequence[str]]:
    """The names of the nodes that such a job could get, busy or not. More than those do no harm.

    It is for a scheduler that accepts a job whose ``excluded_nodes`` leave it none. Without the
    hook, that job looks like one in a busy queue, and waits until the exclusions end.

    :param job: A submission that excludes nodes.
    """


@_first
def classify_failure(job: JobSpec, result: Result) -> Failure | None:
    """What a failed submit or cancel command means. Enables the right retry.

    With no answer, a command that timed out is an outage and any other is a refusal.

    :param job: The submission, or for a cancel a single job of this pool.
    :param result: What the command did. `Result.classify` looks its output up in a table.
    """


@_first
def job_variables(job: JobSpec) -> Variables:
    """Where a running job finds its id, index and budget. Give any that you can.

    :param job: What this submission asks for.
    """


@_first
def name_array_elements(job: JobSpec, job_id: str, first: int, last: int) -> str | None:
    """The id of one element of an array, such as ``15_7``, or of a range, such as ``15_[7-9]``.

    Ranges are used only to cancel. For a range, ``None`` does not defer: it says that the
    scheduler has no such form, and each element is then named by itself.

    :param job: The submission, or for a cancel a single job of this pool.
    :param job_id: The array's id, as `parse_job_id` gave it.
    :param first: The first element, counted from 1.
    :param last: The last element. For a single one, it equals ``first``.
    """


@_first
def build_launcher(job: JobSpec) -> str | None:
    """Shell words that run a command once on each node of a job. Enables ``nodes`` above 1.

    Return ``""`` if there is no way, although the plugin that you extend has one. The user's
    ``launcher`` option takes its place.

    :param job: The final job, after every plugin's `adjust_job`.
    """


@_first
def directive_syntax() -> Syntax:
    """Which setting a directive sets, and how a bare walltime reads.

    With it, a user's directive replaces the generated one, and the deadline honours it.
    """


@_hookspec
def adjust_job(job: JobSpec) -> JobSpec | None:
    """The job as it is to be asked for: ``dataclasses.replace(job, queue="gpu")``.

    Every plugin is called once for each pool, as the cluster is made, and the base last. So this
    is the place to warn, and to refuse a request with a `ConfigError`. The workers and the
    launcher follow a change of cores, memory or nodes.

    :param job: What the options ask for, as the plugins before this one have changed it.
    """


@_hookspec
def edit_header(job: JobSpec, lines: list[str]) -> list[str] | None:
    """The final directives, or ``None`` to leave them. Every plugin edits, base first.

    :param job: What this submission asks for.
    :param lines: The generated directives and then the user's, as edited so far.
    """


@_hookspec
def declare_options() -> type:
    """A dataclass whose fields become keywords and config keys. Every plugin's are gathered.

    Values are checked against the annotations (``bool``, ``int``, ``float``, ``str``, ``Path``,
    ``timedelta``, `Bytes`, ``Literal``, ``list[str]``, ``dict``, and unions of them), then by
    ``__post_init__``. ``Annotated[int, "text"]`` gives a field its help. Every field arrives as
    ``job.options.<name>``.

    A field with the name of a core option sets that option's default, and the option keeps its
    type. The same goes for an option of the plugin that you extend.
    """


@_hookspec
def inspect_site(job: JobSpec) -> Dialogue[Mapping[str, object]]:
    """Values that the site itself can give for options. Every plugin is asked, once for each pool.

    They replace defaults, never what the user set. The scheduler's commands may be missing:
    leave out what cannot be learned. A value for ``launcher`` serves in place of
    `build_launcher`, but cannot follow `adjust_job`.

    :param job: What the user's options ask for, before any `adjust_job`.
    """


@_first
def detect() -> Dialogue[bool]:
    """Whether this is the scheduler of this machine. Enables ``make_cluster()`` with no name.

    It is not inherited. A plugin that is detected wins over the one it extends.
    """


@_first
def extends() -> str:
    """The name of the installed plugin that supplies every hook this one lacks."""


@_hookspec
def omit_hooks() -> Sequence[str]:
    """The names of hooks that this plugin does not inherit, such as ``["find_submission"]``.

    The core then acts as if the plugins that it extends lacked them. Every plugin is asked.
    """
