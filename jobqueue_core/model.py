"""The values that pass between the core, its plugins and its users."""

from __future__ import annotations

import enum
import math
import re
import shlex
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NewType, TypeVar

from jobqueue_core.errors import CommandError, ConfigError, SubmitError
from jobqueue_core.logs import as_text

Bytes = NewType("Bytes", int)
"""The type of an option that users write as ``"16GB"`` or ``"16 GiB"``."""

_MIB = 2**20
# How much of a command's output a message shows.
_QUOTED_CHARACTERS = 2000


@dataclass(frozen=True)
class Command:
    """A program for the core to run on the submitting host, without a shell."""

    argv: Sequence[str]
    stdin: Path | str | None = None
    """A file to read from, or the text itself."""
    env: Mapping[str, str | None] = field(default_factory=dict)
    """Changes to the environment. ``None`` unsets, and its name may be a pattern: ``"SLURM_*"``."""
    keep_env: Sequence[str] = ()
    """Names or patterns that are never unset."""
    stop_on: str = field(default="", kw_only=True)
    """Text on stderr at which the core stops the program, for one that would sleep and retry."""
    secrets: Sequence[str] = field(default=(), kw_only=True)
    """Texts, such as a token, that show as ``***`` in logs, messages and recorded samples.

    Other users of the host can still read `argv`, so give a secret in `stdin` or `env`.
    """

    def __str__(self) -> str:
        return shlex.join(without_secrets(str(word), self.secrets) for word in self.argv)

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if name != "secrets"}
        fields = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return without_secrets(f"Command({fields})", self.secrets)


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    # The longest first, since one may be part of another.
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


@dataclass(frozen=True)
class Result:
    """What a `Command` did. One that could not start or finish says so on ``stderr``."""

    returncode: int
    stdout: str = ""
    stderr: str = ""
    command: Command | None = None
    cut_short: bool = False
    """It gave no answer: it was stopped at a limit or `Command.stop_on`, or the host was busy."""

    @property
    def message(self) -> str:
        """The program's own words, for an error message."""
        words = "\n".join(filter(None, (self.stderr.strip(), self.stdout.strip())))
        words = as_text(without_secrets(words, self.command.secrets if self.command else ()))
        if len(words) > _QUOTED_CHARACTERS:
            half = _QUOTED_CHARACTERS // 2
            words = f"{words[:half]} [...] {words[-half:]}"
        program = Path(self.command.argv[0]).name if self.command else "the command"
        return f"{program} exited with {self.returncode}: {words or '(no output)'}"

    def checked(self) -> Result:
        """This result, or a `CommandError` if the program failed."""
        if self.returncode != 0:
            raise CommandError(self.message)
        return self

    def unexpected(self) -> CommandError:
        """The error to raise for output that the hook cannot read."""
        return CommandError(f"Unexpected output. {self.message}")

    def classify(self, patterns: Mapping[Failure, str]) -> Failure | None:
        """The first failure whose pattern is found in the output.

        ``GONE`` counts only if it matches every line of stderr. If that is empty, stdout is used.
        """
        complaints = [line for line in (self.stderr.strip() or self.stdout).splitlines() if line]
        for failure, pattern in patterns.items():
            if failure is not Failure.GONE:
                if re.search(pattern, f"{self.stdout}\n{self.stderr}"):
                    return failure
            elif complaints and all(re.search(pattern, line) for line in complaints):
                return failure
        return None

    def job_id(self, *patterns: str) -> str:
        """Group 1 of the line of stdout that is wholly one of ``patterns``, tried in order.

        It raises `SubmitError` if no line matches. It also does if two lines give different ids,
        since one might be a banner.
        """
        lines = [line.strip() for line in self.stdout.splitlines()]
        for pattern in patterns:
            ids = {match[1] for line in lines if (match := re.fullmatch(pattern, line, re.A))}
            if len(ids) == 1:
                return ids.pop()
            if ids:
                break
        raise SubmitError(self.message)


_Answer = TypeVar("_Answer")
Dialogue = Generator[Command, Result, _Answer]
"""A hook that yields each `Command` it needs, is sent its `Result`, and returns its answer."""


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """What one submission asks of the scheduler."""

    name: str = "dask-worker"
    tag: str = "00000000-0"
    """``<pool id>-<serial number>``: belongs to this submission alone, and is never reused."""
    cores: int = 1
    memory: int | None = None
    """Bytes. Like ``cores`` and ``gpus``, it is for each node."""
    walltime: timedelta | None = None
    queue: str | None = None
    project: str | None = None
    account: str | None = None
    gpus: int = 0
    nodes: int = 1
    array_size: int = 1
    """Above 1, an array whose elements are numbered from 1."""
    log_directory: Path = Path()
    working_directory: Path = Path()
    """Where the cluster was made."""
    inputs: Path = Path()
    """A folder of files that the job needs, keys among them. See `Variables.inputs`."""
    shell: str = "/bin/bash"
    """The script's interpreter, for schedulers that ignore the ``#!`` line."""
    user_settings: Mapping[str, str] = field(default_factory=dict)
    """What the user's own directives set, by the names in `Syntax.settings`.

    The option ``walltime="unlimited"`` shows here too, as that word, and `walltime` is ``None``.
    """
    options: Any = None
    """The options that the plugins declared, as attributes."""
    excluded_nodes: tuple[str, ...] = ()
    """Nodes that have failed jobs, as `Status.node` or `Variables.node` named them.

    Keep the job off them if the scheduler can, beside any that the user's own directives exclude.
    """
    gpu_type: str | None = None
    """The ``a100`` of ``gpus="a100:1"``: letters, digits, ``_``, ``.``, ``+`` and ``-``.

    The core refuses it unless it changes the directives or the submit command. So an `adjust_job`
    that turns it into something else, such as a queue, sets it to ``None``.
    """
    _from_directives: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def effective(self) -> JobSpec:
        """The job with what the user's own directives set, for a site's rules to check.

        After ``--time=600``, ``job.effective.walltime`` is ten hours, whatever `walltime` is. It is
        ``None`` for no limit, or for one that cannot be read. The same goes for `queue`, `project`,
        `account`, `nodes` and `cores`. For memory and GPUs, see `user_settings`.
        """
        return replace(self, **self._from_directives)

    @property
    def unique_name(self) -> str:
        """The name to give the scheduler, by which the submission can be found again."""
        return f"{self.name}-{self.tag}"

    @property
    def log_stem(self) -> str:
        """Element N writes its log to ``{log_stem}-N.log``; a plain job is element 1.

        A scheduler that appends to its output file as the job runs can be pointed at the
        same file. Point any other at ``{log_stem}-N.out``, which is read if there is no log.
        """
        return str(self.log_directory / re.sub(r"[^A-Za-z0-9_.-]", "_", self.unique_name))

    @property
    def memory_mib(self) -> int | None:
        """`memory`, rounded up."""
        return None if self.memory is None else (self.memory + _MIB - 1) // _MIB

    @property
    def walltime_minutes(self) -> int | None:
        """`walltime`, rounded up."""
        return None if self.walltime is None else math.ceil(self.walltime.total_seconds() / 60)

    @property
    def walltime_clock(self) -> str | None:
        """`walltime` as ``HH:MM:SS``, with hours beyond 24."""
        if self.walltime is None:
            return None
        minutes, seconds = divmod(math.ceil(self.walltime.total_seconds()), 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"

    @property
    def billed_to(self) -> str | None:
        """`account` or else `project`, for schedulers that have one flag for both."""
        if self.account and self.project and self.account != self.project:
            raise ConfigError("This scheduler takes one name to bill: give account or project.")
        return self.account or self.project

    def with_project_as_account(self) -> JobSpec:
        """For `adjust_job`, on schedulers where ``project`` is an old name for ``account``."""
        if self.project:
            fate = "It is ignored, since account is set." if self.account else "It still works."
            message = f"On this scheduler, project is now called account. {fate}"
            warnings.warn(message, FutureWarning, stacklevel=2)
        return replace(self, account=self.account or self.project, project=None)


def quote(value: str, option: str, *, refuse: str = '"', escape: str = "") -> str:
    """``value`` as one word of a directive, in double quotes if it needs any.

    Characters in ``escape`` get a backslash. Those in ``refuse``, which the scheduler has
    no way to take, give a `ConfigError` that names ``option``.
    """
    for character in value:
        if character in refuse or not character.isprintable():
            raise ConfigError(
                f"{option}={value!r} holds {character!r}, which this scheduler cannot take."
            )
    if re.fullmatch(r"[A-Za-z0-9_@%+=:,./^-]+", value):
        return value
    return '"' + "".join(f"\\{c}" if c in escape else c for c in value) + '"'


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """How a scheduler's directives read."""

    prefix: str
    """What starts a directive, such as ``#SBATCH``.

    With an empty prefix, the directives stay out of the script. `submit_command` then passes
    them on, and what it gives as ``stdin`` text is shown with the script.
    """
    settings: Mapping[str, str] = field(default_factory=dict)
    """For each setting, a regular expression that finds it in a directive, its value as group 1.

    Choose any names. The core itself reads ``name``, ``queue``, ``project``, ``account``,
    ``nodes``, ``cores`` (for each of ``tasks``), ``exclusive``, ``memory``, ``output``, ``error``
    and ``walltime``, and refuses a user's ``array``. A space within quotes counts as part of a
    word.
    """
    bare_walltimes: Sequence[str] = ()
    """What ``90`` and ``1:30`` mean here, such as ``("M", "M:S")``. Units are H, M and S."""

    @staticmethod
    def flag(*spellings: str) -> str:
        """The expression for a flag with a value, such as ``flag("-p", "--partition")``."""
        # A one-letter flag may be joined to its value, as in -t30.
        forms = (rf"{s}[=\s]+" if len(s) > 2 else rf"{s}\s*" for s in spellings)
        return rf"(?:^|\s)(?:{'|'.join(forms)})(\S+)"


@dataclass(frozen=True, kw_only=True)
class Variables:
    """Shell expressions for what a running job knows of itself. Each may expand to nothing."""

    job_id: str = ""
    array_index: str = ""
    """Counted from 1. Giving it tells the core that the scheduler has arrays."""
    cores: str = ""
    """All that the job was granted on this node. It is billed for them until a status says more."""
    gpu_ids: str = ""
    """The GPUs that it was granted here, as ``CUDA_VISIBLE_DEVICES`` is to name them: ``2,3``."""
    memory: str = ""
    """Bytes. Zero means unknown."""
    nodes: str = ""
    """How many the job holds. Enables a cluster inside an allocation."""
    inputs: str = ""
    """Where the scheduler puts a copy of `JobSpec.inputs`. Enables nodes that share no folder."""
    node: str = ""
    """The scheduler's name for the node, if that may differ from its host name."""


class JobState(str, enum.Enum):
    """Where a job stands."""

    PENDING = "pending"
    HELD = "held"
    """Waits until a person releases it."""
    STUCK = "stuck"
    """Still queued, but can never start. The core cancels it."""
    RUNNING = "running"
    DRAINING = "draining"
    """Handing over its results before it leaves. Set by the core alone."""
    COMPLETED = "completed"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    FAILED = "failed"

    def __str__(self) -> str:
        return self.value

    @property
    def ended(self) -> bool:
        return self.value in ("completed", "timeout", "cancelled", "failed")


class Interruption(enum.Enum):
    """What the site did to a job, through no fault of the job or its tasks."""

    PREEMPTED = "preempted"
    """It was ended or requeued, or still runs in its grace time."""
    SUSPENDED = "suspended"
    """It is stopped on its node, and may go on later. Its state is still ``RUNNING``."""
    NODE_FAILED = "node failed"


@dataclass(frozen=True)
class Status:
    """What the scheduler says of one job."""

    state: JobState
    reason: str = ""
    """Why it waits or why it ended, if the scheduler says. A bare exit code is no reason."""
    exit_code: int | None = None
    # These details are left out of comparisons, so that a test need name only those it is about.
    node: str = field(default="", compare=False, kw_only=True)
    """Where its script runs or ran, by the name that the scheduler takes to exclude a node."""
    expected_start: datetime | None = field(default=None, compare=False, kw_only=True)
    """Of a job that waits. Like ``deadline``, it is in local time unless it has a time zone."""
    deadline: datetime | None = field(default=None, compare=False, kw_only=True)
    """When the scheduler will end a job that runs, as things stand. The job is drained by then."""
    started_at: datetime | None = field(default=None, compare=False, kw_only=True)
    """When it started, by the same clock as ``deadline``. It shows how far that is from ours."""
    ended_at: datetime | None = field(default=None, compare=False, kw_only=True)
    """When it gave up its cores. Beside ``started_at``, it makes the bill exact."""
    cores: int | None = field(default=None, compare=False, kw_only=True)
    """All that a job which has started was granted, on all nodes, as the site bills them."""
    gpus: int | None = field(default=None, compare=False, kw_only=True)
    """The same for GPUs. ``None`` if the scheduler does not say."""
    interruption: Interruption | None = field(default=None, compare=False, kw_only=True)
    unsatisfiable: bool = field(default=False, compare=False, kw_only=True)
    """The scheduler has ended it because it could never start. It is reported as ``STUCK`` is."""


class Failure(enum.Enum):
    """What a failed command means."""

    REFUSED = "refused"
    """Asking again will not help."""
    LIMIT = "limit"
    """Fewer jobs, or the same ones later, may be accepted."""
    OUTAGE = "outage"
    """The scheduler did not answer. The command may have had its effect."""
    GONE = "gone"
    """A cancel whose only complaint is that jobs had already ended."""


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """One job of a cluster, as it stood when ``cluster.jobs`` was read."""

    id: str
    state: JobState
    reason: str
    """Why it waits or why it ended."""
    exit_code: int | None
    pool: str
    workers: tuple[str, ...]
    """The names of its connected workers."""
    log_path: Path
    submitted_at: datetime
    started_at: datetime | None
    draining_at: datetime | None
    deadline: datetime | None
    ended_at: datetime | None
    node: str = ""
    expected_start: datetime | None = None
    """The scheduler's estimate, while the job waits."""

    @property
    def job_id(self) -> str:
        """`id`, by dask-jobqueue's name for it."""
        return self.id
