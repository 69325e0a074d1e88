"""Drives a plugin through the real core, with recorded answers in place of a scheduler."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from jobqueue_core.batch.client import BatchClient
from jobqueue_core.batch.configure import configure
from jobqueue_core.errors import CommandError
from jobqueue_core.fleet import Accepted, Cancel, Rejected
from jobqueue_core.host.transport import CANNOT_START
from jobqueue_core.jobscript.script import Contact
from jobqueue_core.model import Command, Failure, Result, Status
from jobqueue_core.plugins.samples import Answer, as_result


@dataclass(frozen=True)
class Outcome:
    """What the core made of a submit, search or cancel."""

    ids: tuple[str, ...] = ()
    failure: Failure | None = None
    message: str = ""


class Bench:
    """A cluster's batch side, for the installed plugin ``scheduler`` and these ``options``.

    Each method answers the commands that it causes with ``answers``, in order. ``site`` answers
    by the start of the command line instead. Any other command is "not found".
    """

    TAG = "00000000-1"

    def __init__(
        self, scheduler: str, /, *, site: Mapping[str, Answer] | None = None, **options: Any
    ) -> None:
        self._site = site or {}
        self._answers: list[Answer] = []
        self.commands: list[Command] = []
        """Those that the last call ran."""
        self.excluded_nodes: tuple[str, ...] = ()
        """Set it to see `header` and `submit` as they are once these nodes have failed jobs."""
        self._template = configure(scheduler, options, self._execute, self.TAG[:8])
        self._client = BatchClient(
            self._template, lambda job: self._template.script(job, Contact())
        )

    @property
    def header(self) -> list[str]:
        return self._template.header(self._template.job(excluded=self.excluded_nodes))

    @property
    def script(self) -> str:
        return self._template.shown(Contact())

    @property
    def walltime(self) -> timedelta | None:
        """The limit that the core reads from the final directives."""
        seconds = self._template.policy.walltime
        return None if seconds is None else timedelta(seconds=seconds)

    @property
    def has_arrays(self) -> bool:
        return self._template.policy.max_array_size > 1

    def has(self, hook: str) -> bool:
        return self._template.plugins.has(hook)

    def submit(self, *answers: Answer, jobs: int = 1, tag: str = TAG) -> Outcome:
        self._expect(answers)
        return _outcome(self._client.submit(tag, jobs, self.excluded_nodes))

    def find(self, *answers: Answer, jobs: int = 1, tag: str = TAG) -> Outcome:
        self._expect(answers)
        return _outcome(self._client.search(tag, jobs))

    def status(self, job_ids: Sequence[str], *answers: Answer) -> Mapping[str, Status]:
        """Raises `CommandError` where the core would take the states as unknown."""
        self._expect(answers)
        statuses = self._client.poll(job_ids)
        if isinstance(statuses, Rejected):
            raise CommandError(statuses.message)
        return statuses

    def history(self, job_ids: Sequence[str], *answers: Answer) -> Mapping[str, Status]:
        """What the accounting says. It is empty if the hook fails."""
        self._expect(answers)
        statuses = self._client.history(job_ids)
        return {} if isinstance(statuses, Rejected) else statuses

    def cancel(self, job_ids: Sequence[str], *answers: Answer) -> Outcome:
        self._expect(answers)
        return _outcome(self._client.cancel(Cancel(tuple(job_ids))))

    @property
    def _script_file(self) -> str:
        return self._template.script(self._template.job(), Contact())

    def _commands_to_submit(self, jobs: int) -> list[Command]:
        """Those that `submit_command` yields, and then the one that it returns."""
        self._expect(())
        template, job = self._template, self._template.job(size=jobs)
        last = template.submit_command(job, template.script(job, Contact()), template.run)
        return [*self.commands, last]

    def _expect(self, answers: Sequence[Answer]) -> None:
        self._answers, self.commands = list(answers), []

    def _execute(self, command: Command, timeout: float) -> Result:
        self.commands.append(command)
        answer = next(
            (a for start, a in self._site.items() if str(command).startswith(start)), None
        )
        if answer is None:
            missing = Result(CANNOT_START, "", f"{command.argv[0]}: command not found")
            answer = self._answers.pop(0) if self._answers else missing
        return dataclasses.replace(as_result(answer), command=command)


def _outcome(answer: Accepted | Rejected | None) -> Outcome:
    if isinstance(answer, Rejected):
        return Outcome(answer.stray_ids, answer.failure, answer.message)
    return Outcome(answer.element_ids if answer else ())
