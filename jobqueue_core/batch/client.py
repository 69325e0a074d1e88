"""Carries out the fleet's requests through the hooks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from jobqueue_core.batch.request import JobRequest
from jobqueue_core.errors import CommandError, JobqueueError, PluginError, SubmitError
from jobqueue_core.fleet import Accepted, Cancel, Rejected, Submit, ids_in
from jobqueue_core.model import Command, Failure, JobSpec, Result, Status, without_secrets
from jobqueue_core.plugins.answers import STATUS_TIMES, WrongAnswerError
from jobqueue_core.plugins.calling import Runner

logger = logging.getLogger("jobqueue")

# More ids are split among several commands. An array is one id.
MAX_IDS_PER_CANCEL = 1000
MAX_IDS_PER_POLL = 10_000

_Arguments = ParamSpec("_Arguments")
_Answer = TypeVar("_Answer")


def never_raises(
    request: Callable[_Arguments, _Answer],
) -> Callable[_Arguments, _Answer | Rejected]:
    """The fleet sends nothing more until a request is answered, so even a bug must give one."""

    @functools.wraps(request)
    def answered(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Answer | Rejected:
        try:
            return request(*args, **kwargs)
        except Exception as error:
            logger.debug("Internal error", exc_info=error)
            return internal_error(error)

    return answered


def internal_error(error: Exception) -> Rejected:
    """It counts as an outage, since the command may have had its effect."""
    message = f"jobqueue met an internal error: {error!r}"
    return Rejected(Failure.OUTAGE, message, bug=JobqueueError)


class BatchClient:
    """Submits, finds, polls and cancels one pool's jobs. Those block, and never raise."""

    def __init__(
        self, request: JobRequest, script_of: Callable[[JobSpec], str] | None = None
    ) -> None:
        """To submit, it needs ``script_of``, which gives the text of a job's script file."""
        self._request, self._plugins, self._script_of = request, request.plugins, script_of

    def submit(self, tag: str, size: int, excluded: tuple[str, ...] = ()) -> Accepted | Rejected:
        return self.send(Submit(tag, size, excluded))

    @never_raises
    def send(self, order: Submit) -> Accepted | Rejected:
        job = self._request.job_for(order)
        command = self._prepare_submit(job)
        if isinstance(command, Rejected):
            return command
        result = self._request.run(command)
        if result.cut_short:
            return self._explain_stopped_submit(job, result)
        results = [result]
        try:
            run = self._noting(results)
            return self.accepted(
                job, self._plugins.ask("parse_job_id", run, job=job, result=result)
            )
        except JobqueueError as error:
            # After a submit that succeeded, the trouble may be that of a follow-up question.
            failed = next((each for each in reversed(results) if each.returncode), result)
            rejection = self._explain_failed_submit(job, failed, error)
        if rejection.failure is Failure.REFUSED and not rejection.stray_ids:
            # Some submit commands fail, or print no id, although the job is queued.
            found = self._search(job)
            if found and ids_in(found):
                return found
        return rejection

    @never_raises
    def search(self, tag: str, size: int) -> Accepted | Rejected | None:
        """None if there is no such job, or no way to look for one."""
        return self._search(self._request.job(tag, size))

    @never_raises
    def poll(self, job_ids: Sequence[str]) -> Mapping[str, Status] | Rejected:
        return self._statuses("query_status", job_ids)

    @never_raises
    def history(self, job_ids: Sequence[str]) -> Mapping[str, Status] | Rejected:
        return self._statuses("query_history", job_ids)

    @never_raises
    def cancel(self, order: Cancel) -> Rejected | None:
        job = self._request.job()
        problem = None
        try:
            ids = list(order.job_ids)
            for array_id, first, last in order.ranges:
                ids += self._range_ids(job, array_id, first, last)
            for command in self.cancel_commands(ids):
                result = self._request.run(command)
                failure = self._classify(job, result) if result.returncode else Failure.GONE
                if failure is Failure.OUTAGE:
                    return Rejected(failure, result.message)
                if failure is not Failure.GONE:
                    problem = Rejected(failure, result.message)
        except JobqueueError as error:
            return _rejected(Failure.REFUSED, error)
        return problem

    def cancel_commands(self, job_ids: Sequence[str]) -> list[Command]:
        job, options = self._request.job(), self._request.settings.commands
        commands: list[Command] = []
        for chunk in _chunks(job_ids, MAX_IDS_PER_CANCEL):
            answer = self._plugins.require("cancel", self._request.run, job=job, job_ids=chunk)
            commands += [answer] if isinstance(answer, Command) else answer
        return [options.customised(command, "cancel", set(job_ids)) for command in commands]

    def accepted(self, job: JobSpec, answer: str | Sequence[str] | None) -> Accepted:
        """The jobs behind the ids that the batch scheduler gave for a submission."""
        given = [answer] if isinstance(answer, str) else answer or ()
        ids = tuple(str(job_id).strip() for job_id in given)
        # An id is one word, and none that a command would take for a flag.
        if not ids or not all(re.fullmatch(r"[^\s\0-][^\s\0]*", job_id) for job_id in ids):
            raise SubmitError("No job id was found in the output.")
        is_array = job.array_size > 1 and self._plugins.has("name_array_elements")
        expected = 1 if is_array else job.array_size
        if len(ids) != expected:
            raise SubmitError(f"The scheduler gave {len(ids)} ids instead of {expected}.", ids)
        if not is_array:
            return Accepted(ids)
        try:
            indices = range(1, job.array_size + 1)
            return Accepted(tuple(self._element_id(job, ids[0], i) for i in indices), ids[0])
        except PluginError as error:
            raise SubmitError(str(error), ids) from error

    def leaves_no_node(self, order: Submit) -> bool:
        job = self._request.job_for(order)
        try:
            nodes = self._plugins.ask("list_nodes", self._request.run, job=job)
        except JobqueueError:
            return False
        # One command may give a name with its domain, and another without.
        excluded = {node.partition(".")[0] for node in job.excluded_nodes}
        return bool(nodes) and all(str(node).partition(".")[0] in excluded for node in nodes)

    def _prepare_submit(self, job: JobSpec) -> Command | Rejected:
        """A command that the hook needs first may meet an outage, as the submit itself may."""
        assert self._script_of
        results: list[Result] = []
        try:
            return self._request.submit_command(job, self._script_of(job), self._noting(results))
        except JobqueueError as error:
            if results and isinstance(error, CommandError):
                return self._explain_failed_submit(job, results[-1], error)
            return _rejected(Failure.REFUSED, error)

    def _noting(self, results: list[Result]) -> Runner:
        def run(command: Command) -> Result:
            results.append(self._request.run(command))
            return results[-1]

        return run

    def _search(self, job: JobSpec) -> Accepted | Rejected | None:
        try:
            ids = self._plugins.ask("find_submission", self._request.run, job=job)
            return self.accepted(job, ids) if ids else None
        except JobqueueError as error:
            return _rejected(Failure.OUTAGE, error)

    def _statuses(self, hook: str, job_ids: Sequence[str]) -> Mapping[str, Status] | Rejected:
        statuses: dict[str, Status] = {}
        job, run = self._request.job(), self._request.run
        try:
            for chunk in _chunks(job_ids, MAX_IDS_PER_POLL):
                statuses |= self._plugins.require(hook, run, job=job, job_ids=chunk)
        except JobqueueError as error:
            return _rejected(Failure.OUTAGE, error)
        if self._request.settings.commands.submit_host:
            return {job_id: _without_local_times(each) for job_id, each in statuses.items()}
        return statuses

    def _explain_stopped_submit(self, job: JobSpec, result: Result) -> Accepted | Rejected:
        """What it said before it was stopped may name a limit. It may have got through even so."""
        with contextlib.suppress(PluginError):
            if self._plugins.ask("classify_failure", job=job, result=result) is Failure.LIMIT:
                return self._search(job) or Rejected(Failure.LIMIT, result.message)
        return Rejected(Failure.OUTAGE, result.message)

    def _explain_failed_submit(
        self, job: JobSpec, result: Result, error: JobqueueError
    ) -> Rejected:
        words, message = str(error), result.message
        # A plugin's own words may add to the scheduler's. A crash over a refusal does not.
        adds_something = isinstance(error, SubmitError | CommandError) or result.returncode == 0
        if adds_something and words.strip() not in message:
            message = words if message in words else f"{message}\n{words}"
        try:
            failure = self._classify(job, result)
        except PluginError as broken:
            failure, message = Failure.REFUSED, f"{message}\n{broken}"
        message = without_secrets(message, result.command.secrets if result.command else ())
        return Rejected(failure, message, getattr(error, "job_ids", ()))

    def _classify(self, job: JobSpec, result: Result) -> Failure:
        if result.cut_short:
            return Failure.OUTAGE
        return self._plugins.ask("classify_failure", job=job, result=result) or Failure.REFUSED

    def _element_id(self, job: JobSpec, array_id: str, index: int) -> str:
        name: str = self._plugins.require(
            "name_array_elements", job=job, job_id=array_id, first=index, last=index
        )
        return name

    def _range_ids(self, job: JobSpec, array_id: str, first: int, last: int) -> list[str]:
        """One id for the range if the batch scheduler has such a form, and else one for each."""
        if first < last:
            span = {"job_id": array_id, "first": first, "last": last}
            if name := self._plugins.ask("name_array_elements", may_defer=False, job=job, **span):
                return [name]
        return [self._element_id(job, array_id, index) for index in range(first, last + 1)]


def _rejected(failure: Failure, error: JobqueueError) -> Rejected:
    bug = PluginError if isinstance(error, WrongAnswerError) else None
    return Rejected(failure, str(error), getattr(error, "job_ids", ()), bug)


def _without_local_times(status: Status) -> Status:
    """Another host's local time cannot be read here: it may be in another time zone."""
    times = {name: getattr(status, name) for name in STATUS_TIMES}
    local: dict[str, Any] = {name: None for name, at in times.items() if at and not at.tzinfo}
    return dataclasses.replace(status, **local) if local else status


def _chunks(ids: Sequence[str], size: int) -> Iterator[list[str]]:
    for start in range(0, len(ids), size):
        yield list(ids[start : start + size])
