"""Passes a fleet's messages on to the user, each with the log that explains it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from jobqueue_core.batch.explain import Evidence, evidence_of, with_log
from jobqueue_core.batch.request import JobRequest
from jobqueue_core.errors import JobqueueError
from jobqueue_core.fleet import Report, StopReason
from jobqueue_core.host.executor import SerialExecutor

# When a hundred jobs end together, the first few tell the story.
_REPORTS_AT_ONCE = 3
# Seconds to wait for a log, whose file system may hang.
_LOG_TIMEOUT = 10


class JobMessages:
    """Logs one pool's reports, and keeps its reason to stop ready to be raised."""

    def __init__(
        self, request: JobRequest, files: SerialExecutor, log: Callable[[int, str], None]
    ) -> None:
        self._request, self._files, self._record = request, files, log
        self.explained: StopReason | None = None
        """The reason whose log has been read."""
        self._explanation = ""

    def error_for(self, reason: StopReason | None) -> JobqueueError | None:
        """None until its log has been read."""
        return reason.error(self._explanation) if reason and reason == self.explained else None

    async def report(self, reports: list[Report], reason: StopReason | None) -> None:
        reports = sorted(reports, key=lambda report: -report.level)
        for report in reports[:_REPORTS_AT_ONCE]:
            self._record(report.level, await self._explain(report.message, report.log_of))
        if rest := reports[_REPORTS_AT_ONCE:]:
            self._record(
                rest[0].level, f"There is news of {len(rest)} more jobs: see cluster.jobs."
            )
        if reason and reason != self.explained:
            self._explanation = await self._explain(reason.message, reason.log_of)
        self.explained = reason

    async def evidence(self, key: str, ending: str) -> Evidence:
        try:
            reading = self._files.run(evidence_of, self._request, key, ending)
            return await asyncio.wait_for(reading, _LOG_TIMEOUT)
        except asyncio.TimeoutError:
            return Evidence()

    async def _explain(self, message: str, key: str | None) -> str:
        if key is None:
            return message
        try:
            reading = self._files.run(with_log, message, self._request, key)
            return await asyncio.wait_for(reading, _LOG_TIMEOUT)
        except asyncio.TimeoutError:
            return f"{message}\nIts log, {self._request.log_path(key)}, cannot be read just now."
