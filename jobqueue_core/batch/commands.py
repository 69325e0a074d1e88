"""Carries out the fleet's requests through the hooks. Every call blocks, and none raises."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from jobqueue_core.batch.blueprint import Blueprint
from jobqueue_core.errors import JobqueueError, PluginError, SubmitError
from jobqueue_core.fleet.actions import Accepted, Cancel, Rejected
from jobqueue_core.model import Command, Failure, JobSpec, Result, Status

MAX_IDS_PER_CANCEL = 1000
MAX_IDS_PER_POLL = 10_000


class Commands:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._call = blueprint.plugins.call
        self._run = blueprint.run

    def submit(self, job: JobSpec) -> Accepted | Rejected:
        try:
            result = self._run(self._blueprint.submit_command(job))
        except JobqueueError as error:
            return Rejected(Failure.REFUSED, str(error))
        if result.cut_short:
            return Rejected(Failure.OUTAGE, result.message)
        try:
            ids = self._call("parse_job_id", str | list | tuple | None, job=job, result=result)
            return self.accepted(job, ids)
        except JobqueueError as error:
            rejection = self._reject(job, result, error)
        if rejection.failure is Failure.REFUSED and not rejection.stray_ids:
            # Some submit commands fail, or print no id, although the job is queued.
            found = self.search(job)
            if isinstance(found, Accepted) or (found and found.stray_ids):
                return found
        return rejection

    def search(self, job: JobSpec) -> Accepted | Rejected | None:
        """None if there is no such job, or no way to look for one."""
        try:
            ids = self._call("find_submission", list | tuple | None, self._run, job=job)
            return self.accepted(job, ids) if ids else None
        except JobqueueError as error:
            return Rejected(Failure.OUTAGE, str(error), getattr(error, "job_ids", ()))

    def poll(self, job_ids: Sequence[str]) -> Mapping[str, Status] | Rejected:
        statuses: dict[str, Status] = {}
        job = self._blueprint.job()
        try:
            for chunk in _chunks(job_ids, MAX_IDS_PER_POLL):
                statuses |= self._call("query_status", Mapping, self._run, job=job, job_ids=chunk)
        except JobqueueError as error:
            return Rejected(Failure.OUTAGE, str(error))
        if not all(isinstance(status, Status) for status in statuses.values()):
            return Rejected(Failure.OUTAGE, "query_status must map each id to a Status.")
        return statuses

    def cancel(self, request: Cancel) -> Rejected | None:
        job = self._blueprint.job()
        problem = None
        try:
            ids = [
                *request.job_ids,
                *(i for span in request.ranges for i in self._span(job, *span)),
            ]
            for command in self.cancel_commands(ids):
                result = self._run(command)
                failure = self._classify(job, result) if result.returncode else Failure.GONE
                if failure is Failure.OUTAGE:
                    return Rejected(failure, result.message)
                if failure is not Failure.GONE:
                    problem = Rejected(failure, result.message)
        except JobqueueError as error:
            return Rejected(Failure.REFUSED, str(error))
        return problem

    def cancel_commands(self, job_ids: Sequence[str]) -> list[Command]:
        job = self._blueprint.job()
        commands: list[Command] = []
        for chunk in _chunks(job_ids, MAX_IDS_PER_CANCEL):
            answer = self._call("cancel", Command | list | tuple, self._run, job=job, job_ids=chunk)
            commands += [answer] if isinstance(answer, Command) else answer
        return [self._blueprint.settings.commands.customised(each, "cancel") for each in commands]

    def accepted(self, job: JobSpec, answer: str | Sequence[str] | None) -> Accepted:
        """The jobs behind the ids that the scheduler gave for a submission."""
        ids = tuple(str(i).strip() for i in ([answer] if isinstance(answer, str) else answer or ()))
        if not ids or not all(re.fullmatch(r"[^\s\0-]\S*", job_id) for job_id in ids):
            raise SubmitError("No job id was found in the output.")
        is_array = job.array_size > 1 and self._blueprint.plugins.has("name_array_elements")
        expected = 1 if is_array else job.array_size
        if len(ids) != expected:
            raise SubmitError(f"The scheduler gave {len(ids)} ids instead of {expected}.", ids)
        if not is_array:
            return Accepted(ids)
        try:
            indices = range(1, job.array_size + 1)
            return Accepted(tuple(self._span(job, ids[0], i, i)[0] for i in indices), ids[0])
        except PluginError as error:
            raise SubmitError(str(error), ids) from error

    def _reject(self, job: JobSpec, result: Result, error: JobqueueError) -> Rejected:
        words = str(error)
        # A plugin's own words may add to the scheduler's. Its stumbling over a refusal does not.
        own = isinstance(error, SubmitError) or result.returncode == 0
        message = result.message
        if own and words.strip() not in message:
            message = words if message in words else f"{message}\n{words}"
        try:
            failure = self._classify(job, result)
        except PluginError as broken:
            failure, message = Failure.REFUSED, f"{message}\n{broken}"
        return Rejected(failure, message, getattr(error, "job_ids", ()))

    def _classify(self, job: JobSpec, result: Result) -> Failure:
        if result.cut_short:
            return Failure.OUTAGE
        return (
            self._call("classify_failure", Failure | None, job=job, result=result)
            or Failure.REFUSED
        )

    def _span(self, job: JobSpec, job_id: str, first: int, last: int) -> list[str]:
        expect = str if first == last else str | None
        name = self._call(
            "name_array_elements", expect, job=job, job_id=job_id, first=first, last=last
        )
        return (
            [name] if name else [self._span(job, job_id, i, i)[0] for i in range(first, last + 1)]
        )


def _chunks(ids: Sequence[str], size: int) -> Iterator[list[str]]:
    for start in range(0, len(ids), size):
        yield list(ids[start : start + size])
