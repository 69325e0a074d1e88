"""Follows one job that an owner runs in, by its status files and by polls, until it has ended."""

from __future__ import annotations

import contextlib
import math
import time
from datetime import datetime

from jobqueue_core.batch.explain import with_log
from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.on_this_host import OnThisHost
from jobqueue_core.detached.scheduler_job.record import JobRecord
from jobqueue_core.detached.scheduler_job.request import JobRequest
from jobqueue_core.detached.scheduler_job.walltimes import Walltimes
from jobqueue_core.errors import JobFailedError
from jobqueue_core.fleet import Rejected, clock_offset
from jobqueue_core.host.folder import StatusFile
from jobqueue_core.model import Interruption, JobState, Status

# All in seconds. Between two looks at the files:
TICK = 0.5
# Until the first poll, by which a job that need not wait has started, and between later ones:
_FIRST_POLL, _POLL_WHILE_SERVING, _POLL_WHILE_LEAVING = 3, 20, 2
# For how long a status command may fail to see a new job.
_STATUS_LAG = 300
# That the site's prologue may take. A larger gap before the script starts is one between clocks.
_LONGEST_PROLOGUE = 600
# For an owner to close its cluster, beyond close_timeout, and for a cancelled job to go.
_TO_CLOSE, _TO_LEAVE = 30, 30
# For the batch scheduler to say why a job has exited, and before the walltime that count as at it.
_TO_SAY_WHY, _ABOUT_ON_TIME = 10, 2


class JobEndedError(JobFailedError):
    """The job has ended, or can never start."""

    is_by_user = False
    is_by_site = False
    bad_node = ""
    """Where it failed before it could serve, if that can be avoided."""


class FollowedJob(JobRecord):
    """A record that keeps itself up to date."""

    def __init__(
        self,
        files: ClusterFiles,
        options: UserOptions,
        record: Record,
        walltimes: Walltimes | None = None,
    ) -> None:
        super().__init__(files, record, walltimes)
        self._place, self._request = OnThisHost(files.name), JobRequest(self, options, files.path)
        self._exit: StatusFile | None = None
        self._was_in_doubt, self._was_looking = False, self._request.is_new
        self._last_status: Status | None = None
        self._next_poll = time.monotonic() + _FIRST_POLL
        self._running_since = time.monotonic() if "started_at" in self.known else math.inf

    def submit(self) -> None:
        self._request.submit()

    def promote(self) -> None:
        super().promote()
        if self._running_since < math.inf:
            self._running_since = time.monotonic()

    def look(self) -> None:
        """Raises `JobEndedError`, or `OSError` if the files cannot be read just now."""
        files, policy, is_present = (
            self._files,
            self._request.template.policy,
            self._record is Record.JOB,
        )
        had_exited = self._exit
        self._read_status_files()
        contact = files.read(Record.CONTACT) if is_present else None
        if contact:
            self.note(report=contact.get("report"), has_served=True)
        if self._exit and not had_exited:
            self._leaves_within(_TO_SAY_WHY)
        if self._exit:
            raise self._ended(f"exited with code {self._exit.number}")
        if time.monotonic() >= self._next_poll:
            self._judge(self._status(), serves=is_present and bool(self.known.get("has_served")))
            is_calm = contact and not self._was_in_doubt
            pause = max(policy.poll_interval, _POLL_WHILE_SERVING if is_calm else 0)
            self._next_poll = time.monotonic() + pause
        running_for = time.monotonic() - self._running_since
        if is_present and running_for > policy.startup_timeout and files.lacks(Record.OWNER):
            raise self._ended("did not start the cluster within startup_timeout")

    def _read_status_files(self) -> None:
        try:
            files = self._request.template.folder.take_status_files()
        except OSError:  # They are asked for again.
            return
        for file in files:
            if file.kind == "start":
                self._running_since = min(self._running_since, time.monotonic())
                # A monitor that took over hears late. The node's clock is then the better guess.
                heard_at = time.time() if self._was_looking else file.number
                self.note(started_at=file.number, heard_at=heard_at, state="running")
                self.note(queue_seconds=max(0, heard_at - self.known.get("submitted_at", heard_at)))
            elif file.kind == "warning":
                self._given_notice()
            elif file.kind == "exit":
                self._exit = file
                if self._was_looking:
                    self.note(alive_at=time.time())
        self._was_looking = True

    def _status(self) -> Status | Rejected | None:
        """None if the batch scheduler does not know the job."""
        job_id = self.known["id"]
        if not self._request.template.policy.can_poll:
            return Status(JobState.RUNNING if "started_at" in self.known else JobState.PENDING)
        answer = self._request.client.poll([job_id])
        if isinstance(answer, Rejected):
            return answer
        if status := answer.get(job_id):
            self._take_in(status)
        return status

    def _take_in(self, status: Status) -> None:
        self._last_status = status
        if status.started_at and status.cores:
            self.note(cores=status.cores, gpus=status.gpus or 0)
        if status.started_at and status.ended_at and status.state.ended:
            self.note(seconds=(status.ended_at - status.started_at).total_seconds())
        if status.interruption not in (None, Interruption.SUSPENDED):
            self._given_notice()

    def _given_notice(self) -> None:
        """The owner reads the time by its node's clock."""
        known = self.known
        if "notice_at" not in known:
            offset = known.get("started_at", 0) - known.get("heard_at", known.get("started_at", 0))
            self.note(notice_at=time.time() + offset)

    def _judge(self, status: Status | Rejected | None, *, serves: bool) -> None:
        known = self.known
        job = f"The scheduler_job, {known['id']},"
        if isinstance(status, Rejected):
            self.note(waiting=f"{job} cannot be seen just now. {status.message}")
            return
        # It takes two polls in a row to give up a job that has not been seen to end.
        was_in_doubt = self._was_in_doubt
        self._was_in_doubt = status is None or (
            not status.state.ended
            and (
                status.state is JobState.STUCK or (serves and status.state is not JobState.RUNNING)
            )
        )
        if self._was_in_doubt and not was_in_doubt:
            return
        if status is None:
            was_seen = known.get("was_seen") or "started_at" in known
            is_overdue = time.time() - known["submitted_at"] > _STATUS_LAG
            if (was_seen or is_overdue) and not (serves and self._place.answers()):
                raise self._ended(self._fate())
        elif status.state.ended:
            raise self._ended(f"has ended: {_in_words(status)}")
        elif status.state is JobState.STUCK:
            request = self._request.template.policy.request
            raise JobEndedError(f"{job} can never start: {status.reason}. It asks for {request}.")
        elif status.state is JobState.PENDING and self._waits_in_vain():
            raise JobEndedError(f"{job} has not started with a longer walltime.")
        elif serves and status.state is not JobState.RUNNING and not self._place.answers():
            raise self._ended("was requeued", is_by_site=True)
        else:
            waiting = f"{job} is {_in_words(status)}"
            if status.state is JobState.RUNNING:
                waiting = ""
                self._running_since = min(self._running_since, time.monotonic())
            elif status.expected_start and status.expected_start.timestamp() > time.time() + 60:
                waiting += f", expected to start at {status.expected_start.astimezone():%a %H:%M}"
            self.note(was_seen=True, state=str(status.state), reason=status.reason)
            self.note(
                waiting=waiting and f"{waiting}.", deadline=self._on_node(status, status.deadline)
            )
            self.note(held_from=self._on_node(status, status.started_at))

    def _waits_in_vain(self) -> bool:
        walltimes, waited = self.walltimes, time.time() - self.known["submitted_at"]
        return (
            "started_at" not in self.known
            and bool(walltimes.untried)
            and waited > walltimes.patience
        )

    def _on_node(self, status: Status, at: datetime | None) -> float | None:
        """A time of this status for the owner, and so by its node's clock, as ``started_at`` is."""
        known = self.known
        if not at or "started_at" not in known:
            return None
        if "clock_offset" not in known:
            start = known["started_at"]
            earliest = start - min(time.time() - known["submitted_at"], _LONGEST_PROLOGUE)
            self.note(clock_offset=clock_offset(status, known["walltime"], earliest, start))
        return at.timestamp() + float(known["clock_offset"])

    def _fate(self) -> str:
        if self._request.template.policy.can_ask_history:
            history = self._request.client.history([self.known["id"]])
            if not isinstance(history, Rejected) and self.known["id"] in history:
                self._take_in(history[self.known["id"]])
                return f"has ended: {_in_words(history[self.known['id']])}"
        return "has left the queue"

    def _ended(self, what: str, *, is_by_site: bool = False) -> JobEndedError:
        known, status, signal = self.known, self._last_status, self._exit and self._exit.word
        state = status.state if status and status.state.ended else None
        message = f"The scheduler_job, {known['id']}, {what}."
        has_left = self._record is Record.JOB and self._files.has(Record.LEFT)
        if self._running_since < math.inf and not (has_left or signal):
            if not (known.get("has_served") or self._files.has(Record.OWNER)):
                message += f" Its Python needs jobqueue-core, and to write in {self._files.path}."
            message = with_log(message, self._request.template, f"{self._request.job.tag}-1")
        error = JobEndedError(message)
        is_requeued = "started_at" in known and status and status.state is JobState.PENDING
        is_out_of_time = state is JobState.TIMEOUT or self.seconds_left < _ABOUT_ON_TIME
        error.is_by_site = bool(is_by_site or is_requeued or is_out_of_time or "notice_at" in known)
        # Without a history, a cancel shows only as a signal, or as a job that is gone.
        is_unexplained = not (state and status and status.reason) and (
            signal or not (self._exit or state)
        )
        error.is_by_user = not error.is_by_site and bool(
            state is JobState.CANCELLED or (is_unexplained and not (has_left and not signal))
        )
        is_early = (
            not known.get("has_served") if known.get("follows") else "started_at" not in known
        )
        if (
            is_early
            and status
            and state is JobState.FAILED
            and self._request.template.policy.can_exclude
        ):
            error.bad_node = status.node
        return error

    def end(self) -> None:
        """Let an owner that runs close its cluster. Cancel the job if it does not exit then."""
        folder = self._request.template.folder
        folder.revoke(self._request.job.tag)
        if "id" in self.known:
            has_owner = self._record is Record.JOB and not self._files.lacks(Record.OWNER)
            has_left = has_owner and self._leaves_by_itself()
            if not has_left and self._request.cancel() and self._request.template.policy.can_poll:
                self._leaves_within(_TO_LEAVE)
        folder.revoke_all()
        folder.remove_if_empty()

    def _leaves_by_itself(self) -> bool:
        """An owner that still writes its status is parking results, which may take long."""
        while True:
            before = self._last_sign()
            if self._leaves_within(self._request.template.policy.close_timeout + _TO_CLOSE):
                return True
            if self._last_sign() == before:
                return False

    def _last_sign(self) -> object:
        with contextlib.suppress(OSError):
            if self._files.has(Record.ENDING):
                return (self._files.read(Record.STATUS) or {}).get("as_of")
        return None

    def _leaves_within(self, seconds: float) -> bool:
        deadline, next_poll = time.monotonic() + seconds, 0.0
        while time.monotonic() < deadline:
            had_exited = self._exit is not None
            self._read_status_files()
            if self._exit is not None and not self._request.template.policy.can_poll:
                return True
            if time.monotonic() >= next_poll or (self._exit is not None and not had_exited):
                status = self._status()
                if status is None or (isinstance(status, Status) and status.state.ended):
                    return True
                if isinstance(status, Status) and status.state is not JobState.RUNNING:
                    return False
                next_poll = time.monotonic() + _POLL_WHILE_LEAVING
            time.sleep(TICK)
        return False


def _in_words(status: Status) -> str:
    return f"{status.state} ({status.reason})" if status.reason else str(status.state)
